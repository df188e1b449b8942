// The GEMV kernel for decode. It is memory-bound, so each warp reads two rows of weights once for
// all tokens, while the inputs come from the L1 cache.

#include <type_traits>

#include "device/cuda/plugin/epilogue.cuh"
#include "quant/gpu_workspace.h"

namespace shardfit::cuda {
namespace {

using call::Product;

constexpr int kWarpsInBlock = 4;

constexpr bool is_gated_by_part(const Product& product) {
  return product.gate != Epilogue::none && product.part_count == 2;
}

constexpr int warps_of(const Product& product, int part) {
  const auto rows = static_cast<int>(product.parts[part].weight.matrix.rows);
  if (is_gated_by_part(product)) return part == 0 ? rows : 0;
  return (rows + 1) / 2;
}

/// What a block works on.
struct Share {
  int block = 0;  ///< Index among the blocks with the same input and weights.
  int input_row = 0;
  int output_row = 0;
  int slot = 0;
};

// Consecutive blocks take different (token, expert) pairs, so two pairs with the same expert read
// its weights together and share the L2 cache.
template <int kTokens>
__device__ Share share_of(const Routes& routes) {
  const auto block = static_cast<int>(blockIdx.x);
  if (kTokens > 1 || routes.choices == nullptr) return {block};
  const int choice = block % routes.count;
  return {block / routes.count, routes.input_row(choice), choice, routes.slot(choice)};
}

template <int kTokens>
struct Sums {
  float products[2][kTokens] = {};
  float squares[kTokens] = {};  // Of the inputs, for the norm.
};

template <int kTokens, int kWidth>
__device__ void accumulate(const Product& product, const float* in, int columns, int column,
                           float (&weights)[2][kWidth], const float (&scales)[2],
                           Sums<kTokens>& sums) {
  // The RMSNorm needs no pass of its own. Its weight is multiplied into the matmul's weights, and
  // its division is applied to the finished sums.
  const bool normed = product.norm.data != nullptr;
  if (normed) {
    float gains[kWidth];
    load_elements(product.norm, column, gains);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (product.form.unit_offset) gains[i] += 1;
      weights[0][i] *= gains[i];
      weights[1][i] *= gains[i];
    }
  }
#pragma unroll
  for (int token = 0; token < kTokens; ++token) {
    float inputs[kWidth];
    load_floats(in + int64_t{min(token, product.rows - 1)} * columns + column, inputs);
    float dots[2] = {};
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      dots[0] += weights[0][i] * inputs[i];
      dots[1] += weights[1][i] * inputs[i];
      if (normed) sums.squares[token] += inputs[i] * inputs[i];
    }
    sums.products[0][token] += scales[0] * dots[0];
    sums.products[1][token] += scales[1] * dots[1];
  }
}

template <typename Row, int kTokens>
__device__ Sums<kTokens> sum_rows(const Product& product, const float* in, int columns,
                                  const Row (&rows)[2]) {
  constexpr int kInFlight = kTokens <= 2 ? Row::kInFlight : (Row::kInFlight + 1) / 2;
  constexpr int kStride = kLanes * Row::kWidth;
  Sums<kTokens> sums;
  for (int first = lane() * Row::kWidth; first < columns; first += kInFlight * kStride) {
    typename Row::Chunk chunks[kInFlight][2];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      // Past the end, the last chunk is loaded again, so that no branch separates the loads.
      const int column = min(first + i * kStride, columns - Row::kWidth);
      chunks[i][0] = rows[0].load(column);
      chunks[i][1] = rows[1].load(column);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kStride >= columns) break;
      float weights[2][Row::kWidth];
      const float scales[] = {rows[0].decode(chunks[i][0], weights[0]),
                              rows[1].decode(chunks[i][1], weights[1])};
      accumulate(product, in, columns, first + i * kStride, weights, scales, sums);
    }
  }
  return sums;
}

// With six blocks on each SM, an H100 runs the Q, K and V projections of an 8B model in one wave.
// The other readers would spill registers at that occupancy.
template <typename Row, int kTokens>
[[maybe_unused]] constexpr int kBlocksAtOnce =
    kTokens == 1 && (std::is_same_v<Row, FloatRow<Encoding::bf16>> ||
                     std::is_same_v<Row, FloatRow<Encoding::f16>>)
        ? 6
        : 1;

template <typename Row, int kTokens>
__global__ void __launch_bounds__(kWarpsInBlock* kLanes, (kBlocksAtOnce<Row, kTokens>))
    multiply(const __grid_constant__ Product product) {
  const Share share = share_of<kTokens>(product.routes);
  if (share.slot < 0) return;
  int warp = share.block * kWarpsInBlock + warp_in_block();
  int index = 0;
  for (; index < product.part_count && warp >= warps_of(product, index); ++index) {
    warp -= warps_of(product, index);
  }
  if (index == product.part_count) return;

  // A warp takes two neighbouring rows, or the same row of the gate and of the up projection.
  const bool apart = is_gated_by_part(product);
  const Product::Part& first = product.parts[index];
  const Product::Part& second = product.parts[apart ? 1 : index];
  const int first_row = apart ? warp : 2 * warp;
  const int second_row =
      apart ? warp : min(first_row + 1, static_cast<int>(first.weight.matrix.rows) - 1);
  const auto columns = static_cast<int>(first.weight.matrix.columns);
  const Row rows[] = {Row(first.weight, first_row, share.slot),
                      Row(second.weight, second_row, share.slot)};
  const float* in = product.in + int64_t{share.input_row} * columns;
  const Sums<kTokens> sums = sum_rows<Row, kTokens>(product, in, columns, rows);

  float mine[2] = {};  // Lane t finishes token t.
#pragma unroll
  for (int token = 0; token < kTokens; ++token) {
    float scale = 1;
    if (product.norm.data != nullptr) {
      scale = rsqrtf(warp_reduce(sums.squares[token], Sum()) / columns + product.form.epsilon);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float total = scale * warp_reduce(sums.products[i][token], Sum());
      if (lane() == token) mine[i] = total / rows[i].divisor();
    }
  }
  if (lane() >= product.rows) return;
  const int row = share.output_row + lane();
  if (product.gate != Epilogue::none) {
    second.target.out[row * second.target.stride + warp] =
        gated(product.gate, biased(first.target, first_row, mine[0], share.slot),
              biased(second.target, second_row, mine[1], share.slot), product.gating);
    return;
  }
  finish(first.target, row, first_row, mine[0], share.slot);
  if (second_row != first_row) finish(first.target, row, second_row, mine[1], share.slot);
}

template <typename Row>
auto kernel_for(int rows) {
  static_assert(gpu::kMaxGemvRows == 8);
  return rows == 1   ? multiply<Row, 1>
         : rows == 2 ? multiply<Row, 2>
         : rows <= 4 ? multiply<Row, 4>
                     : multiply<Row, 8>;
}

}  // namespace

cudaError_t launch(const Product& product, cudaStream_t stream) {
  int64_t warps = 0;
  for (int part = 0; part < product.part_count; ++part) warps += warps_of(product, part);
  Grid grid = grid_for_warps(warps, kWarpsInBlock);
  grid.blocks *= product.routes.count;
  return with_reader(product.parts[0].weight, [&](auto reader) {
    return start(kernel_for<typename decltype(reader)::Type>(product.rows), grid, stream, product);
  });
}

}  // namespace shardfit::cuda
