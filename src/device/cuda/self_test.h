#pragma once

#include <vector>

#include "device/step_case.h"

namespace shardfit::cuda {

/// What decides which kernels a model runs.
struct KernelUse {
  std::vector<Matrix> weights = {{Encoding::bf16}};  ///< Only their encodings and scalings count.
  bool may_round = true;
  std::vector<KvLayout> caches;
  std::vector<InputRounding> roundings;
  bool embeds_positions = false;
  NormForm norm = StepCase::kRmsNorm;
  bool norm_bias = false;
  Epilogue gate = Epilogue::silu_gate;
  std::vector<Activation> activations;
  AttentionExtras attention;  ///< All that any layer has. Any number of ring pages counts alike.
  bool has_rules = false;
  bool has_head_products = false;
  std::optional<DeltaHeads> delta;   ///< Only the length of its keys counts.
  std::optional<Routing> routing;    ///< Which experts are held does not count.
  std::vector<ExpertsCase> experts;  ///< Their sizes and slots do not count.
};

/// Runs those kernels on small cases. Returns what the first ones that disagree with `reference`
/// are for, or null. The device keeps the cases' memory, so it should be one of their own.
const char* wrong_kernels(Device& device, const KernelUse& use);

}  // namespace shardfit::cuda
