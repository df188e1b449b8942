// The kernels with recurrent state: causal conv1d and Gated DeltaNet. A thread goes through the
// tokens of one sequence in order, and keeps its part of the state in registers.

#include "device/cuda/plugin/activations.cuh"
#include "device/cuda/plugin/elements.cuh"

namespace shardfit::cuda {
namespace {

// A thread takes one column.
__global__ void causal_conv1d(const __grid_constant__ call::CausalConv1d convolution) {
  constexpr int kTaps = DeltaNetShape::kMaxConvTaps;
  const int64_t width = convolution.weight.matrix.rows;
  const auto taps = static_cast<int>(convolution.weight.matrix.columns);
  for_each_item(convolution.sequences * width, [&](int64_t item) {
    const int64_t sequence = item / width;
    const auto column = static_cast<int>(item % width);
    float* history = convolution.conv_state + sequence * (taps - 1) * width + column;
    float weights[kTaps] = {};
    float values[kTaps] = {};  // Newest first.
    bool has_started = false;
    for (int row = 0; row < convolution.rows; ++row) {
      const TokenRecord token = convolution.tokens[row];
      if (token.sequence != sequence) continue;
#pragma unroll
      for (int age = kTaps - 1; age >= 0; --age) {
        if (age >= taps) continue;
        if (has_started) {
          if (age > 0) values[age] = values[age - 1];
          continue;
        }
        weights[age] = element(convolution.weight, (column + 1) * taps - 1 - age);
        if (age > 0 && age <= token.position)
          values[age] = history[(token.position - age) % (taps - 1) * width];
      }
      has_started = true;
      values[0] = history[token.position % (taps - 1) * width] =
          convolution.in[row * width + column];
      float sum = 0;
#pragma unroll
      for (int age = 0; age < kTaps; ++age) sum += weights[age] * values[age];
      convolution.out[row * width + column] = times_sigmoid(sum, sum);
    }
  });
}

// A warp handles this many columns of one head's state, which fill one 32-byte memory sector. The
// rows of a column are interleaved among its lanes.
constexpr int kStateColumns = 8;
constexpr int kRowLanes = kLanes / kStateColumns;

constexpr int64_t warps_per_head(const DeltaNetShape& heads) {
  return ceil_div(heads.value_dim, kStateColumns);
}

__device__ float sum_in_column(float value) {
#pragma unroll
  for (int distance = kStateColumns; distance < kLanes; distance *= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

template <int kCells>
__global__ void __launch_bounds__(4 * kLanes)
    gated_delta_net(const __grid_constant__ call::GatedDeltaNet delta) {
  const DeltaNetShape& heads = delta.heads;
  const int64_t task = warp_in_grid() / warps_per_head(heads);
  const int64_t sequence = task / heads.value_heads;
  if (sequence >= delta.sequences) return;
  const auto head = static_cast<int>(task % heads.value_heads);
  const int64_t wanted =
      warp_in_grid() % warps_per_head(heads) * kStateColumns + lane() % kStateColumns;
  // Lanes past the last column repeat it, and write nothing.
  const bool writes = wanted < heads.value_dim;
  const int64_t column = writes ? wanted : heads.value_dim - 1;
  float* state = delta.states + task * heads.head_floats() + column;
  const auto for_each_cell = [&](const auto& visit) {
#pragma unroll
    for (int cell = 0; cell < kCells; ++cell) {
      const int i = cell * kRowLanes + lane() / kStateColumns;
      if (i < heads.key_dim) visit(cell, i);
    }
  };
  const float rate = expf(element(delta.a_log, head));
  const float dt_bias = element(delta.dt_bias, head);

  float cells[kCells];
  bool has_started = false;
  for (int64_t row = 0; row < delta.rows; ++row) {
    const TokenRecord token = delta.tokens[row];
    if (token.sequence != sequence) continue;
    if (!has_started) {
      for_each_cell([&](int cell, int i) {
        cells[cell] = token.position == 0 ? 0 : state[i * heads.value_dim];
      });
      has_started = true;
    }
    const int64_t first = (row * heads.key_heads + heads.key_head_of(head)) * heads.key_dim;
    const float* key = delta.keys + first;
    const float* query = delta.queries + first;
    const int64_t at = row * heads.value_heads + head;
    const float dt = delta.dt[at] + dt_bias;
    const float decay = expf(-rate * (dt > 20 ? dt : log1pf(expf(dt))));

    float squares = 0;
    float dot = 0;
    for_each_cell([&](int cell, int i) {
      squares += key[i] * key[i];
      dot += key[i] * cells[cell];
    });
    const float key_scale = rsqrtf(sum_in_column(squares) + DeltaNetShape::kEpsilon);
    const float residual =
        delta.values[at * heads.value_dim + column] - decay * key_scale * sum_in_column(dot);
    const float written = key_scale * times_sigmoid(residual, delta.beta[at]);

    squares = dot = 0;
    for_each_cell([&](int cell, int i) {
      cells[cell] = decay * cells[cell] + key[i] * written;
      squares += query[i] * query[i];
      dot += query[i] * cells[cell];
    });
    const float query_scale =
        rsqrtf((sum_in_column(squares) + DeltaNetShape::kEpsilon) * heads.key_dim);
    const float out = query_scale * sum_in_column(dot);
    if (writes && lane() < kStateColumns) delta.out[at * heads.value_dim + column] = out;
  }
  if (!has_started || !writes) return;
  for_each_cell([&](int cell, int i) { state[i * heads.value_dim] = cells[cell]; });
}

}  // namespace

cudaError_t launch(const call::CausalConv1d& convolution, cudaStream_t stream) {
  const Grid grid = grid_for_items(convolution.sequences * convolution.weight.matrix.rows);
  return start(causal_conv1d, grid, stream, convolution);
}

cudaError_t launch(const call::GatedDeltaNet& delta, cudaStream_t stream) {
  constexpr int kMaxCells = DeltaNetShape::kMaxKeyDim / kRowLanes;
  const DeltaNetShape& heads = delta.heads;
  const auto kernel = heads.key_dim <= DeltaNetShape::kMaxKeyDim / 2
                          ? gated_delta_net<kMaxCells / 2>
                          : gated_delta_net<kMaxCells>;
  return start(kernel, grid_for_warps(delta.sequences * heads.value_heads * warps_per_head(heads)),
               stream, delta);
}

}  // namespace shardfit::cuda
