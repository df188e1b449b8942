// The GEMV kernel for decode. It is memory-bound, so each warp reads two rows of weights once for
// all tokens, while the inputs come from the L1 cache.

#include <type_traits>

#include "device/cuda/plugin/epilogue.cuh"
#include "quant/gpu_workspace.h"

namespace shardfit::cuda {
namespace {

using call::Gemv;

constexpr int kWarpsInBlock = 4;

constexpr bool is_gated_by_part(const Gemv& gemv) {
  return gemv.gate != Epilogue::none && gemv.part_count == 2;
}

constexpr int warps_of(const Gemv& gemv, int part) {
  const auto rows = static_cast<int>(gemv.parts[part].weight.matrix.rows);
  if (is_gated_by_part(gemv)) return part == 0 ? rows : 0;
  return (rows + 1) / 2;
}

struct BlockWork {
  int block = 0;  ///< Index among the blocks with the same input and weights.
  int input_row = 0;
  int output_row = 0;
  int slot = 0;
};

// Consecutive blocks take different (token, expert) pairs, so two pairs with the same expert read
// its weights together and share the L2 cache.
template <int kTokens>
__device__ BlockWork work_of(const ExpertRoutes& routes) {
  const auto block = static_cast<int>(blockIdx.x);
  if (kTokens > 1 || routes.routed_experts == nullptr) return {block};
  const int assignment = block % routes.count;
  return {block / routes.count, routes.input_row(assignment), assignment, routes.slot(assignment)};
}

template <int kTokens>
struct Sums {
  float dots[2][kTokens] = {};
  float squares[kTokens] = {};  // Of the inputs, for the norm.
};

template <int kTokens, int kWidth>
__device__ void accumulate_chunk(const Gemv& gemv, const float* in, int columns, int column,
                                 float (&weights)[2][kWidth], const float (&scales)[2],
                                 Sums<kTokens>& sums) {
  // The RMSNorm needs no pass of its own. Its weight is multiplied into the matmul's weights, and
  // its division is applied to the finished sums.
  const bool normed = gemv.norm.data != nullptr;
  if (normed) {
    float gains[kWidth];
    load_elements(gemv.norm, column, gains);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (gemv.params.unit_offset) gains[i] += 1;
      weights[0][i] *= gains[i];
      weights[1][i] *= gains[i];
    }
  }
#pragma unroll
  for (int token = 0; token < kTokens; ++token) {
    float inputs[kWidth];
    load_floats(in + int64_t{min(token, gemv.rows - 1)} * columns + column, inputs);
    float dots[2] = {};
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      dots[0] += weights[0][i] * inputs[i];
      dots[1] += weights[1][i] * inputs[i];
      if (normed) sums.squares[token] += inputs[i] * inputs[i];
    }
    sums.dots[0][token] += scales[0] * dots[0];
    sums.dots[1][token] += scales[1] * dots[1];
  }
}

template <typename Row, int kTokens>
__device__ Sums<kTokens> sum_rows(const Gemv& gemv, const float* in, int columns,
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
      accumulate_chunk(gemv, in, columns, first + i * kStride, weights, scales, sums);
    }
  }
  return sums;
}

// With six blocks on each SM, an H100 runs the Q, K and V projections of an 8B model in one wave.
// The other readers would spill registers at that occupancy.
template <typename Row, int kTokens>
[[maybe_unused]] constexpr int kMinBlocksPerSm =
    kTokens == 1 && (std::is_same_v<Row, FloatRow<Encoding::bf16>> ||
                     std::is_same_v<Row, FloatRow<Encoding::f16>>)
        ? 6
        : 1;

template <typename Row, int kTokens>
__global__ void __launch_bounds__(kWarpsInBlock* kLanes, (kMinBlocksPerSm<Row, kTokens>))
    gemv_kernel(const __grid_constant__ Gemv gemv) {
  const BlockWork work = work_of<kTokens>(gemv.routes);
  if (work.slot < 0) return;
  int warp = work.block * kWarpsInBlock + warp_in_block();
  int index = 0;
  for (; index < gemv.part_count && warp >= warps_of(gemv, index); ++index) {
    warp -= warps_of(gemv, index);
  }
  if (index == gemv.part_count) return;

  // A warp takes two neighbouring rows, or the same row of the gate and of the up projection.
  const bool apart = is_gated_by_part(gemv);
  const Gemv::Part& first = gemv.parts[index];
  const Gemv::Part& second = gemv.parts[apart ? 1 : index];
  const int first_row = apart ? warp : 2 * warp;
  const int second_row =
      apart ? warp : min(first_row + 1, static_cast<int>(first.weight.matrix.rows) - 1);
  const auto columns = static_cast<int>(first.weight.matrix.columns);
  const Row rows[] = {Row(first.weight, first_row, work.slot),
                      Row(second.weight, second_row, work.slot)};
  const float* in = gemv.in + int64_t{work.input_row} * columns;
  const Sums<kTokens> sums = sum_rows<Row, kTokens>(gemv, in, columns, rows);

  float mine[2] = {};  // Lane t finishes token t.
#pragma unroll
  for (int token = 0; token < kTokens; ++token) {
    float scale = 1;
    if (gemv.norm.data != nullptr) {
      scale = rsqrtf(warp_reduce(sums.squares[token], Sum()) / columns + gemv.params.epsilon);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float total = scale * warp_reduce(sums.dots[i][token], Sum());
      if (lane() == token) mine[i] = total / rows[i].global_scale();
    }
  }
  if (lane() >= gemv.rows) return;
  const int row = work.output_row + lane();
  if (gemv.gate != Epilogue::none) {
    second.target.out[row * second.target.stride + warp] =
        gated(gemv.gate, biased(first.target, first_row, mine[0], work.slot),
              biased(second.target, second_row, mine[1], work.slot), gemv.glu);
    return;
  }
  store_with_epilogue(first.target, row, first_row, mine[0], work.slot);
  if (second_row != first_row)
    store_with_epilogue(first.target, row, second_row, mine[1], work.slot);
}

template <typename Row>
auto kernel_for(int rows) {
  static_assert(gpu::kMaxGemvRows == 8);
  return rows == 1   ? gemv_kernel<Row, 1>
         : rows == 2 ? gemv_kernel<Row, 2>
         : rows <= 4 ? gemv_kernel<Row, 4>
                     : gemv_kernel<Row, 8>;
}

}  // namespace

cudaError_t launch(const Gemv& gemv, cudaStream_t stream) {
  int64_t warps = 0;
  for (int part = 0; part < gemv.part_count; ++part) warps += warps_of(gemv, part);
  Grid grid = grid_for_warps(warps, kWarpsInBlock);
  grid.blocks *= gemv.routes.count;
  return with_reader(gemv.parts[0].weight, [&](auto reader) {
    return start(kernel_for<typename decltype(reader)::type>(gemv.rows), grid, stream, gemv);
  });
}

}  // namespace shardfit::cuda
