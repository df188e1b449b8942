#pragma once

#include <vector>

#include "device/cuda/gpu.h"

namespace shardfit::cuda {

/// What decides which kernels a model runs.
struct KernelUse {
  std::vector<Encoding> encodings = {Encoding::bf16};
  bool may_round = true;
  std::vector<KvLayout> caches;
};

/// Runs those kernels on small cases, and throws a CheckError unless they agree with `reference`.
/// It leaves nothing on the GPU but the code that it loaded.
void check_kernels(const Gpu& gpu, const KernelUse& use);

}  // namespace shardfit::cuda
