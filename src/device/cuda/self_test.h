#pragma once

#include <vector>

#include "device/cuda/gpu.h"

namespace shardfit::cuda {

/// What decides which kernels a model runs.
struct KernelUse {
  std::vector<Matrix> weights = {{Encoding::bf16}};  ///< Only their encodings and scalings count.
  bool may_round = true;
  std::vector<KvLayout> caches;
  std::vector<InputRounding> roundings;
};

/// Runs those kernels on small cases, and throws a CheckError unless they agree with `reference`.
/// It leaves nothing on the GPU but the code that it loaded.
void check_kernels(const Gpu& gpu, const KernelUse& use);

}  // namespace shardfit::cuda
