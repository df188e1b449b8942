// The MoE kernels around the experts' matmuls: routing, sorting, gating and combining.

#include <cmath>

#include "device/cuda/plugin/activations.cuh"
#include "device/held.h"

namespace shardfit::cuda {
namespace {

// A warp handles one token, and scans its scores once for each of the top-k experts.
__global__ void route_tokens(const __grid_constant__ call::Route route) {
  if (warp_in_grid() >= route.rows) return;
  const float* scores = route.scores + int64_t{warp_in_grid()} * route.experts;
  RoutedExpert* choices = route.out + warp_in_grid() * route.routing.top_k;

  float largest = -INFINITY;
  for (int i = lane(); i < route.experts; i += kLanes) largest = fmaxf(largest, scores[i]);
  largest = warp_reduce(largest, Largest());
  float total = 0;  // NaN unless all scores are finite.
  for (int i = lane(); i < route.experts; i += kLanes) {
    total += (route.routing.renormalized ? 0 : expf(scores[i] - largest)) + scores[i] * 0;
  }
  total = warp_reduce(total, Sum());

  uint64_t last = 0;
  for (int choice = 0; choice < route.routing.top_k; ++choice) {
    uint64_t best = 0;
    for (int i = lane(); i < route.experts; i += kLanes) {
      const uint64_t rank = rank_of(scores[i], i);
      if (rank > best && (choice == 0 || rank < last)) best = rank;
    }
    last = warp_reduce(best, Largest());
    const int expert = index_of_rank(last);
    const float weight = expf(scores[expert] - largest);
    if (route.routing.renormalized) total += weight;
    if (lane() == choice % kLanes) {
      choices[choice] = {static_cast<float>(index_among(route.routing.local_experts, expert)),
                         weight};
    }
  }
  for (int i = lane(); i < route.routing.top_k; i += kLanes) choices[i].weight /= total;
}

__global__ void sort_rows(const __grid_constant__ call::SortRows sort) {
  const int64_t sorted = blockIdx.x;
  const int64_t other = sort.indices[sorted] / sort.repeats;
  const float* in = sort.in + (sort.back ? sorted : other) * sort.width;
  float* out = sort.out + (sort.back ? other : sorted) * sort.width;
  for_each_in_block(sort.width, [&](int i) { out[i] = in[i]; });
}

__global__ void gate_values(const __grid_constant__ call::Gate gate) {
  for_each_item(gate.count, [&](int64_t i) {
    gate.out[i] = gated(gate.gating, gate.gates[i * gate.step], gate.ups[i * gate.step]);
  });
}

__global__ void mix_runs(const __grid_constant__ call::Mix mix) {
  for_each_item(int64_t{mix.rows} * mix.width, [&](int64_t i) {
    const int64_t first = i / mix.width * mix.chosen;
    const float* in = mix.in + first * mix.width + i % mix.width;
    float sum = 0;
    for (int rank = 0; rank < mix.chosen; ++rank) {
      const RoutedExpert choice = mix.choices[first + rank];
      sum += choice.weight * (is_elsewhere(choice) ? 0 : in[rank * mix.width]);
    }
    mix.out[i] = sum;
  });
}

}  // namespace

cudaError_t launch(const call::Route& route, cudaStream_t stream) {
  return start(route_tokens, grid_for_warps(route.rows), stream, route);
}

cudaError_t launch(const call::SortRows& sort, cudaStream_t stream) {
  return start(sort_rows, grid_for_rows(sort.rows, sort.width), stream, sort);
}

cudaError_t launch(const call::Gate& gate, cudaStream_t stream) {
  return start(gate_values, grid_for_items(gate.count), stream, gate);
}

cudaError_t launch(const call::Mix& mix, cudaStream_t stream) {
  return start(mix_runs, grid_for_items(int64_t{mix.rows} * mix.width), stream, mix);
}

}  // namespace shardfit::cuda
