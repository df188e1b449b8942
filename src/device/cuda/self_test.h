// The load-time self-test of a GPU, which covers the kernels that a model will use.

#pragma once

#include <vector>

#include "device/selftest/op_test.h"

namespace shardfit::cuda {

/// The properties of a model that determine which kernels it runs.
struct KernelUse {
  std::vector<Matrix> weights = {{Encoding::bf16}};  ///< Only their encodings and scalings matter.
  bool quantize_activations = true;
  std::vector<KvLayout> caches;
  std::vector<ActivationQuant> activation_quants;
  bool embeds_positions = false;
  NormParams norm = OpTest::kRmsNorm;
  bool norm_bias = false;
  Epilogue gate = Epilogue::silu_gate;
  std::vector<UnaryOp> unary_ops;
  /// The attention features that any layer uses. All nonzero values of `ring_pages` are equivalent.
  AttentionExtras attention;
  bool has_rowwise_ops = false;
  bool has_per_head_matmuls = false;
  std::optional<DeltaNetShape> delta;   ///< Only `key_dim` matters.
  std::optional<RouterParams> routing;  ///< `local_experts` is ignored.
  std::vector<MoeTestConfig> experts;   ///< Their sizes and slots are ignored.
};

/// Runs the kernels of `use` on small inputs. Returns the name of the first group of kernels that
/// disagrees with the `reference` device, or null. The test's memory is never freed, so `device`
/// should be a temporary one.
const char* find_wrong_kernels(Device& device, const KernelUse& use);

}  // namespace shardfit::cuda
