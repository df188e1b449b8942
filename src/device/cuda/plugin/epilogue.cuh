// Applies a linear layer's bias and fused epilogue to one matmul result, and stores it.

#pragma once

#include "device/cuda/plugin/activations.cuh"
#include "device/cuda/plugin/weights.cuh"

namespace shardfit::cuda {

__device__ inline float biased(const call::MatmulOutput& target, int column, float dot, int slot) {
  return target.bias.data == nullptr ? dot : dot + element(target.bias, column, slot);
}

__device__ inline void store_with_epilogue(const call::MatmulOutput& target, int row, int column,
                                           float dot, int slot = 0) {
  const int64_t at = row * target.stride + column;
  float value = biased(target, column, dot, slot);
  if (target.epilogue == Epilogue::add) {
    value += target.other[at];
  } else if (target.epilogue != Epilogue::none) {
    value = gated(target.epilogue, target.other[at], value);
  }
  target.out[at] = value;
}

}  // namespace shardfit::cuda
