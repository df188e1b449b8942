#pragma once

#include "device/cuda/plugin/weights.cuh"

namespace shardfit::cuda {

__device__ inline float silu(float x) {
  return x / (1 + expf(-x));
}

__device__ inline float biased(const call::Target& target, int column, float product) {
  return target.bias.data == nullptr ? product : product + element(target.bias, column);
}

__device__ inline void finish(const call::Target& target, int row, int column, float product) {
  const int64_t at = row * target.stride + column;
  float value = biased(target, column, product);
  if (target.epilogue == Epilogue::add) value += target.other[at];
  if (target.epilogue == Epilogue::silu_gate) value *= silu(target.other[at]);
  target.out[at] = value;
}

}  // namespace shardfit::cuda
