// Fake quantization of activations, as a checkpoint's config specifies.

#include <cmath>

#include "device/cuda/plugin/elements.cuh"
#include "quant/fake_quant_grid.h"

namespace shardfit::cuda {
namespace {

using call::FakeQuant;
using Scope = ActivationQuant::Scope;

constexpr int group_size_of(const FakeQuant& fake_quant) {
  const bool grouped =
      fake_quant.quant.scope == Scope::group && fake_quant.quant.group < fake_quant.width;
  return grouped ? static_cast<int>(fake_quant.quant.group) : fake_quant.width;
}

__device__ Range rows_of_sequence(const FakeQuant& fake_quant, int row) {
  const auto sequence = [&](int64_t at) {
    return fake_quant
        .tokens[fake_quant.token_indices == nullptr ? at : fake_quant.token_indices[at]]
        .sequence;
  };
  Range rows{row, row + 1};
  while (rows.begin > 0 && sequence(rows.begin - 1) == sequence(row)) --rows.begin;
  while (rows.end < fake_quant.rows && sequence(rows.end) == sequence(row)) ++rows.end;
  return rows;
}

__device__ FakeQuantGrid find_grid(const FakeQuant& fake_quant, int slot, int row, int first,
                                   int count) {
  if (fake_quant.scale.data != nullptr) {
    return {fake_quant.quant.codes, element(fake_quant.scale, 0, slot),
            fake_quant.zero_point.data == nullptr ? 0 : element(fake_quant.zero_point, 0, slot)};
  }
  const Range rows = fake_quant.quant.scope == Scope::sequence ? rows_of_sequence(fake_quant, row)
                                                               : Range{row, row + 1};
  float below = 0;
  float above = 0;
  for (int64_t at = rows.begin; at < rows.end; ++at) {
    const float* in = fake_quant.in + at * fake_quant.width + first;
    for_each_in_block(count, [&](int i) {
      below = fmaxf(below, -in[i]);
      above = fmaxf(above, in[i]);
    });
  }
  below = block_reduce(below, Max());
  return FakeQuantGrid::for_range(fake_quant.quant, -below, block_reduce(above, Max()));
}

// A block handles one group of a row, or the whole row.
__global__ void fake_quant_groups(const __grid_constant__ FakeQuant fake_quant) {
  const unsigned groups = ceil_div(fake_quant.width, group_size_of(fake_quant));
  const auto row = static_cast<int>(blockIdx.x / groups);
  const auto first = static_cast<int>(blockIdx.x % groups) * group_size_of(fake_quant);
  const int count = min(group_size_of(fake_quant), fake_quant.width - first);
  const int slot = fake_quant.routes.slot(row);
  if (slot < 0) return;
  const int input_row = fake_quant.routes.input_row(row);
  const FakeQuantGrid grid = find_grid(fake_quant, slot, input_row, first, count);
  const float* in = fake_quant.in + int64_t{input_row} * fake_quant.width + first;
  float* out = fake_quant.out + int64_t{row} * fake_quant.width + first;
  for_each_in_block(count, [&](int i) { out[i] = grid.nearest(in[i]); });
}

}  // namespace

cudaError_t launch(const FakeQuant& fake_quant, cudaStream_t stream) {
  const int64_t groups =
      int64_t{fake_quant.rows} * ceil_div(fake_quant.width, group_size_of(fake_quant));
  return start(fake_quant_groups, grid_for_rows(groups, group_size_of(fake_quant)), stream,
               fake_quant);
}

}  // namespace shardfit::cuda
