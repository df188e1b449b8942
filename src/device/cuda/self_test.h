// The load-time self-test of a GPU, which covers the kernels that a model will use.

#pragma once

#include <vector>

#include "device/step_case.h"

namespace shardfit::cuda {

/// The properties of a model that determine which kernels it runs.
struct KernelUse {
  std::vector<Matrix> weights = {{Encoding::bf16}};  ///< Only their encodings and scalings matter.
  bool may_round = true;
  std::vector<KvLayout> caches;
  std::vector<ActivationQuant> roundings;
  bool embeds_positions = false;
  NormParams norm = StepCase::kRmsNorm;
  bool norm_bias = false;
  Epilogue gate = Epilogue::silu_gate;
  std::vector<UnaryOp> activations;
  /// The union over all layers. Only whether `ring_pages` is 0 matters, not its value.
  AttentionExtras attention;
  bool has_rules = false;
  bool has_head_products = false;
  std::optional<DeltaNetShape> delta;   ///< Only `key_dim` matters.
  std::optional<RouterParams> routing;  ///< `local_experts` is ignored.
  std::vector<ExpertsCase> experts;     ///< Their sizes and slots are ignored.
};

/// Runs those kernels on small inputs. Returns the name of the first group of kernels that
/// disagrees with the `reference` device, or null. The test's memory is never freed, so `device`
/// should be a temporary one.
const char* wrong_kernels(Device& device, const KernelUse& use);

}  // namespace shardfit::cuda
