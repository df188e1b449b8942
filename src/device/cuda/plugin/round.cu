// Fake quantization of activations, as a checkpoint's config specifies.

#include <cmath>

#include "device/cuda/plugin/elements.cuh"
#include "quant/fake_quant_grid.h"

namespace shardfit::cuda {
namespace {

using call::Round;
using Scope = ActivationQuant::Scope;

constexpr int run_of(const Round& round) {
  const bool grouped = round.rounding.scope == Scope::group && round.rounding.group < round.width;
  return grouped ? static_cast<int>(round.rounding.group) : round.width;
}

__device__ Range rows_of_sequence(const Round& round, int row) {
  const auto sequence = [&](int64_t at) {
    return round.tokens[round.chosen == nullptr ? at : round.chosen[at]].sequence;
  };
  Range rows{row, row + 1};
  while (rows.begin > 0 && sequence(rows.begin - 1) == sequence(row)) --rows.begin;
  while (rows.end < round.rows && sequence(rows.end) == sequence(row)) ++rows.end;
  return rows;
}

__device__ FakeQuantGrid find_grid(const Round& round, int slot, int row, int first, int count) {
  if (round.scale.data != nullptr) {
    return {round.rounding.codes, element(round.scale, 0, slot),
            round.zero_point.data == nullptr ? 0 : element(round.zero_point, 0, slot)};
  }
  const Range rows =
      round.rounding.scope == Scope::sequence ? rows_of_sequence(round, row) : Range{row, row + 1};
  float below = 0;
  float above = 0;
  for (int64_t at = rows.begin; at < rows.end; ++at) {
    const float* in = round.in + at * round.width + first;
    for_each_in_block(count, [&](int i) {
      below = fmaxf(below, -in[i]);
      above = fmaxf(above, in[i]);
    });
  }
  below = block_reduce(below, Largest());
  return FakeQuantGrid::for_range(round.rounding, -below, block_reduce(above, Largest()));
}

// A block handles one group of a row, or the whole row.
__global__ void round_runs(const __grid_constant__ Round round) {
  const unsigned runs = ceil_div(round.width, run_of(round));
  const auto row = static_cast<int>(blockIdx.x / runs);
  const auto first = static_cast<int>(blockIdx.x % runs) * run_of(round);
  const int count = min(run_of(round), round.width - first);
  const int slot = round.routes.slot(row);
  if (slot < 0) return;
  const int input_row = round.routes.input_row(row);
  const FakeQuantGrid grid = find_grid(round, slot, input_row, first, count);
  const float* in = round.in + int64_t{input_row} * round.width + first;
  float* out = round.out + int64_t{row} * round.width + first;
  for_each_in_block(count, [&](int i) { out[i] = grid.nearest(in[i]); });
}

}  // namespace

cudaError_t launch(const Round& round, cudaStream_t stream) {
  const int64_t runs = int64_t{round.rows} * ceil_div(round.width, run_of(round));
  return start(round_runs, grid_for_rows(runs, run_of(round)), stream, round);
}

}  // namespace shardfit::cuda
