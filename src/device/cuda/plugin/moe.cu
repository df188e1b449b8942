// The MoE kernels around the experts' matmuls: routing, gating and combining.

#include <cmath>

#include "device/cuda/plugin/activations.cuh"
#include "device/local_index.h"

namespace shardfit::cuda {
namespace {

// A warp handles one token, and scans its scores once for each of the top-k experts.
__global__ void route_tokens(const __grid_constant__ call::Route route) {
  if (warp_in_grid() >= route.rows) return;
  const float* scores = route.scores + int64_t{warp_in_grid()} * route.experts;
  RoutedExpert* routed_experts = route.out + warp_in_grid() * route.router.top_k;

  float largest = -INFINITY;
  for (int i = lane(); i < route.experts; i += kLanes) largest = fmaxf(largest, scores[i]);
  largest = warp_reduce(largest, Max());
  float total = 0;  // NaN unless all scores are finite.
  for (int i = lane(); i < route.experts; i += kLanes) {
    total += (route.router.renormalized ? 0 : expf(scores[i] - largest)) + scores[i] * 0;
  }
  total = warp_reduce(total, Sum());

  uint64_t last = 0;
  for (int k = 0; k < route.router.top_k; ++k) {
    uint64_t best = 0;
    for (int i = lane(); i < route.experts; i += kLanes) {
      const uint64_t key = sort_key(scores[i], i);
      if (key > best && (k == 0 || key < last)) best = key;
    }
    last = warp_reduce(best, Max());
    const int expert = index_of_key(last);
    const float weight = expf(scores[expert] - largest);
    if (route.router.renormalized) total += weight;
    if (lane() == k % kLanes) {
      routed_experts[k] = {static_cast<float>(local_index(route.router.local_experts, expert)),
                           weight};
    }
  }
  for (int i = lane(); i < route.router.top_k; i += kLanes) routed_experts[i].weight /= total;
}

__global__ void glu_values(const __grid_constant__ call::Glu gate) {
  for_each_item(gate.count, [&](int64_t i) {
    gate.out[i] = gated(gate.glu, gate.gates[i * gate.stride], gate.ups[i * gate.stride]);
  });
}

__global__ void combine_experts(const __grid_constant__ call::MoeCombine moe_combine) {
  for_each_item(int64_t{moe_combine.rows} * moe_combine.width, [&](int64_t i) {
    const int64_t first = i / moe_combine.width * moe_combine.top_k;
    const float* in = moe_combine.in + first * moe_combine.width + i % moe_combine.width;
    float sum = 0;
    for (int k = 0; k < moe_combine.top_k; ++k) {
      const RoutedExpert routed = moe_combine.routed_experts[first + k];
      sum += routed.weight * (is_remote(routed) ? 0 : in[k * moe_combine.width]);
    }
    moe_combine.out[i] = sum;
  });
}

}  // namespace

cudaError_t launch(const call::Route& route, cudaStream_t stream) {
  return start(route_tokens, grid_for_warps(route.rows), stream, route);
}

cudaError_t launch(const call::Glu& gate, cudaStream_t stream) {
  return start(glu_values, grid_for_items(gate.count), stream, gate);
}

cudaError_t launch(const call::MoeCombine& moe_combine, cudaStream_t stream) {
  return start(combine_experts, grid_for_items(int64_t{moe_combine.rows} * moe_combine.width),
               stream, moe_combine);
}

}  // namespace shardfit::cuda
