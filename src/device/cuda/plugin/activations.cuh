// Activation functions for kernels. Each propagates NaN, which `fminf` and `fmaxf` would not.

#pragma once

#include "device/cuda/plugin/threads.cuh"

namespace shardfit::cuda {

/// x * sigmoid(y)
__device__ inline float times_sigmoid(float x, float y) {
  return x / (1 + expf(-y));
}

// (1 + tanh(y)) / 2 equals sigmoid(2y), which stays precise for very negative y.
__device__ inline float gelu(float x) {
  constexpr float kTwiceRootOfTwoOverPi = 1.5957691216F;
  return times_sigmoid(x, kTwiceRootOfTwoOverPi * (x + 0.044715F * x * x * x));
}

__device__ inline float soft_capped(float x, float cap) {
  return cap * tanhf(x / cap);
}

__device__ inline float gated(const GluParams& glu, float gate, float up) {
  if (gate > glu.limit) gate = glu.limit;
  if (fabsf(up) > glu.limit) up = copysignf(glu.limit, up);
  return times_sigmoid(gate, (glu.slope + glu.cubic * gate * gate) * gate) * (up + glu.shift);
}

__device__ inline float gated(Epilogue function, float gate, float up, const GluParams& glu = {}) {
  return function == Epilogue::gelu_gate ? gelu(gate) * up : gated(glu, gate, up);
}

}  // namespace shardfit::cuda
