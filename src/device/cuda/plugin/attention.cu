// Paged attention with online softmax. A warp processes a tile of query rows that share a KV head,
// so it reads the keys and values once for all of them. For the scores, each lane handles two
// tokens. For the weighted sums, each lane handles two of every 64 dimensions. Warps never wait for
// each other.

#include <cfloat>
#include <cmath>

#include "device/cuda/plugin/activations.cuh"
#include "device/cuda/plugin/elements.cuh"
#include "quant/gpu_workspace.h"

namespace shardfit::cuda {
namespace {

using call::PagedAttention;

constexpr int kRows = gpu::kQueryTile;
constexpr int kStep = gpu::kContextStep;
constexpr int kPage = kPageTokens;
static_assert(kStep == 2 * kLanes && kStep % kPage == 0);

/// A value for each row of the tile, which all lanes read at once from shared memory.
struct alignas(16) Column {
  float of[kRows];
};

/// Elements `index` and `index + 1`, without their scale.
template <KvEncoding kEncoding>
__device__ float2 load_pair(const std::byte* array, int index) {
  if constexpr (kEncoding == KvEncoding::f32) {
    return reinterpret_cast<const float2*>(array)[index / 2];
  } else if constexpr (kEncoding == KvEncoding::bf16) {
    const uint32_t bits = reinterpret_cast<const uint32_t*>(array)[index / 2];
    return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000)};
  } else {
    const char2 codes = reinterpret_cast<const char2*>(array)[index / 2];
    return {static_cast<float>(codes.x), static_cast<float>(codes.y)};
  }
}

constexpr int tiles_of(const PagedAttention& attention) {
  return ceil_div(attention.rows * attention.group, kRows);
}

template <KvEncoding kEncoding, int kChunks>
class Tile {
 public:
  __device__ Tile(const PagedAttention& attention, int tile, int head)
      : attention_(attention),
        head_(head),
        head_dim_(static_cast<int>(attention.cache.layout.head_dim)),
        value_dim_(static_cast<int>(attention.cache.layout.value_dim())),
        first_row_(tile * kRows),
        count_(min(kRows, attention.rows * attention.group - first_row_)),
        queries_(shared_memory<Column>() + warp_in_block() * (head_dim_ + kStep)),
        weights_(queries_ + head_dim_) {}

  // Rows of different sequences are processed in turn, so a NaN in one never reaches another.
  __device__ void run(int split) {
    load_queries();
    for (int begin = 0, end = 0; begin < count_; begin = end) {
      while (end < count_ && sequence_key(end) == sequence_key(begin)) ++end;
      reset(begin, end);
      if (split == 0 && attention_.sinks.data != nullptr) start_from_sinks();
      for (int start = (first_ / kStep + split) * kStep; start <= last_;
           start += attention_.splits * kStep) {
        score_keys(start);
        __syncwarp();
        add_values(start);
        __syncwarp();
      }
      write(split);
    }
  }

 private:
  __device__ TokenRecord token(int row) const {
    return attention_.cache.tokens[(first_row_ + row) / attention_.group];
  }

  __device__ int sequence_key(int row) const { return attention_.cache.sequence_key(token(row)); }

  /// The row's place among all query heads of all tokens.
  __device__ int64_t query_index(int row) const {
    const int flat = first_row_ + row;
    return (flat / attention_.group * attention_.cache.layout.heads + head_) * attention_.group +
           flat % attention_.group;
  }

  __device__ int first_visible(int position) const {
    return attention_.window > 0 ? max(0, position - attention_.window + 1) : 0;
  }

  __device__ void load_queries() {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const float* query = attention_.queries + query_index(min(row, count_ - 1)) * head_dim_;
#pragma unroll
      for (int i = lane(); i < head_dim_; i += kLanes)
        queries_[i].of[row] = attention_.scale * query[i];
    }
    __syncwarp();
  }

  __device__ void reset(int begin, int end) {
    sequence_key_ = sequence_key(begin);
    first_ = first_visible(token(begin).position);
    last_ = token(end - 1).position;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      positions_[row] = row >= begin && row < end ? token(row).position : -1;
      largest_[row] = -FLT_MAX;
      totals_[row] = 0;
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) sums_[row][chunk] = {0, 0};
    }
  }

  // An attention sink is an extra score with no value. Each lane keeps its own total, so only one
  // lane counts the sink.
  __device__ void start_from_sinks() {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const float sink = element(attention_.sinks,
                                 head_ * attention_.group + (first_row_ + row) % attention_.group);
      largest_[row] = fmaxf(sink, -FLT_MAX);
      if (lane() == 0) totals_[row] = expf(sink - largest_[row]);
    }
  }

  __device__ float capped(float score) const {
    return attention_.soft_cap == 0 ? score : soft_capped(score, attention_.soft_cap);
  }

  __device__ void score_keys(int start) {
    // A lane outside the context reads some valid page of it. Unwritten slots may hold NaN, so
    // masked scores are replaced, never multiplied by zero.
    const int position = start + 2 * lane();
    const int slot = position % kPage;
    const std::byte* page =
        attention_.cache.head(sequence_key_, min(max(position, first_), last_), head_);
    float2 scores[kRows] = {};
#pragma unroll 16
    for (int i = 0; i < head_dim_; ++i) {
      const float2 keys = load_pair<kEncoding>(page, i * kPage + slot);
      const Column queries = queries_[i];
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        scores[row].x += queries.of[row] * keys.x;
        scores[row].y += queries.of[row] * keys.y;
      }
    }
    float2 key_scales = {1, 1};
    float2 value_scales = {1, 1};
    if constexpr (kEncoding == KvEncoding::int8) {
      const KvLayout& layout = attention_.cache.layout;
      key_scales = load_pair<KvEncoding::f32>(page + layout.scales_offset(), slot);
      value_scales = load_pair<KvEncoding::f32>(page + layout.value_scales_offset(), slot);
    }

    Column weights[2];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const int first = first_visible(positions_[row]);
      const bool sees_x = position >= first && position <= positions_[row];
      const bool sees_y = position + 1 >= first && position + 1 <= positions_[row];
      const float x = sees_x ? capped(scores[row].x * key_scales.x) : -INFINITY;
      const float y = sees_y ? capped(scores[row].y * key_scales.y) : -INFINITY;
      const float largest = fmaxf(largest_[row], warp_reduce(fmaxf(x, y), Max()));
      const float2 weight = {expf(x - largest), expf(y - largest)};
      rescale(row, expf(largest_[row] - largest));
      largest_[row] = largest;
      totals_[row] += weight.x + weight.y;
      weights[0].of[row] = sees_x ? weight.x * value_scales.x : 0;
      weights[1].of[row] = sees_y ? weight.y * value_scales.y : 0;
    }
    weights_[2 * lane()] = weights[0];
    weights_[2 * lane() + 1] = weights[1];
  }

  __device__ void rescale(int row, float factor) {
    totals_[row] *= factor;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      sums_[row][chunk].x *= factor;
      sums_[row][chunk].y *= factor;
    }
  }

  __device__ void add_values(int start) {
    const int end = min(start + kStep, last_ + 1);
    for (int position = max(start, first_); position < end;) {
      const std::byte* page = attention_.cache.head(sequence_key_, position, head_);
      const int page_start = position / kPage * kPage;
      const int page_end = min(page_start + kPage, end);
#pragma unroll 8
      for (; position < page_end; ++position) {
        add_value(page, position - page_start, weights_[position - start]);
      }
    }
  }

  // An MLA cache stores the values inside the keys, so they have the keys' token-minor layout.
  __device__ float2 load_values(const std::byte* page, int slot, int i) const {
    const KvLayout& layout = attention_.cache.layout;
    if (layout.latent_dim == 0)
      return load_pair<kEncoding>(page + layout.values_offset(), slot * head_dim_ + i);
    const float2 first = load_pair<kEncoding>(page, i * kPage + slot);
    const float2 second = load_pair<kEncoding>(page, (i + 1) * kPage + slot);
    return slot % 2 == 0 ? float2{first.x, second.x} : float2{first.y, second.y};
  }

  // Lanes past the head's end repeat its last pair, and their sums are never written.
  __device__ void add_value(const std::byte* page, int slot, const Column weights) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int i = min(chunk * kStep + 2 * lane(), value_dim_ - 2);
      const float2 values = load_values(page, slot, i);
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        sums_[row][chunk].x += weights.of[row] * values.x;
        sums_[row][chunk].y += weights.of[row] * values.y;
      }
    }
  }

  __device__ void write(int split) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (positions_[row] < 0) continue;
      const float total = warp_reduce(totals_[row], Sum());
      float* out = attention_.out + query_index(row) * value_dim_;
      float scale = 1 / total;
      if (attention_.splits > 1) {
        out = attention_.partials +
              (query_index(row) * attention_.splits + split) * gpu::partial_floats(value_dim_);
        scale = 1;
        if (lane() == 0) *reinterpret_cast<float2*>(out + value_dim_) = {largest_[row], total};
        if (total == 0) continue;
      }
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const int i = chunk * kStep + 2 * lane();
        const float2 sum = sums_[row][chunk];
        if (i < value_dim_) *reinterpret_cast<float2*>(out + i) = {scale * sum.x, scale * sum.y};
      }
    }
  }

  const PagedAttention& attention_;
  int head_;
  int head_dim_;
  int value_dim_;
  int first_row_;
  int count_;
  Column* queries_;
  Column* weights_;

  // State of the current sequence. Rows of other sequences have position -1.
  int sequence_key_;
  int first_;
  int last_;
  int positions_[kRows];
  float largest_[kRows];
  float totals_[kRows];
  float2 sums_[kRows][kChunks];
};

template <KvEncoding kEncoding, int kChunks>
__global__ void __launch_bounds__(4 * kLanes)
    paged_attention(const __grid_constant__ PagedAttention attention) {
  const int tiles = tiles_of(attention);
  const int head = warp_in_grid() / tiles / attention.splits;
  if (head >= attention.cache.layout.heads) return;
  // The last tiles of a prompt take longest, so they start first.
  Tile<kEncoding, kChunks> tile(attention, tiles - 1 - warp_in_grid() % tiles, head);
  tile.run(warp_in_grid() / tiles % attention.splits);
}

// Merges partial results. A block handles one query row, and each thread first loads one split.
__global__ void merge_splits(const __grid_constant__ PagedAttention attention) {
  const auto head_dim = static_cast<int>(attention.cache.layout.value_dim());
  const int64_t stride = gpu::partial_floats(head_dim);
  const float* partials = attention.partials + int64_t{blockIdx.x} * attention.splits * stride;
  const int split = threadIdx.x;
  float2 mine = {-FLT_MAX, 0};
  if (split < attention.splits) {
    mine = *reinterpret_cast<const float2*>(partials + split * stride + head_dim);
  }
  const float weight = expf(mine.x - block_reduce(mine.x, Max()));
  const float total = block_reduce(weight * mine.y, Sum());
  float* weights = shared_memory<float>();
  if (split < attention.splits) weights[split] = mine.y == 0 ? 0 : weight / total;
  __syncthreads();

  for (int i = threadIdx.x; i < head_dim; i += blockDim.x) {
    float sum = 0;
#pragma unroll 8
    for (int part = 0; part < attention.splits; ++part) {
      sum += weights[part] * (weights[part] == 0 ? 0 : partials[part * stride + i]);
    }
    attention.out[int64_t{blockIdx.x} * head_dim + i] = sum;
  }
}

template <KvEncoding kEncoding>
auto kernel_for(int64_t head_dim) {
  return head_dim <= 64    ? paged_attention<kEncoding, 1>
         : head_dim <= 128 ? paged_attention<kEncoding, 2>
         : head_dim <= 256 ? paged_attention<kEncoding, 4>
                           : paged_attention<kEncoding, 8>;
}

}  // namespace

cudaError_t launch(const PagedAttention& attention, cudaStream_t stream) {
  const KvLayout& layout = attention.cache.layout;
  const auto kernel =
      layout.encoding == KvEncoding::f32    ? kernel_for<KvEncoding::f32>(layout.value_dim())
      : layout.encoding == KvEncoding::bf16 ? kernel_for<KvEncoding::bf16>(layout.value_dim())
                                            : kernel_for<KvEncoding::int8>(layout.value_dim());
  // Neighbouring tiles read the same keys, so they share a block and its cache. Splits share
  // nothing, so they spread over blocks. Wide heads are limited by the 48 KiB of shared memory that
  // every GPU gives a block.
  const int in_block = std::min(tiles_of(attention), layout.head_dim <= 256 ? 4 : 2);
  const Grid grid = grid_for_warps(tiles_of(attention) * layout.heads * attention.splits, in_block,
                                   (layout.head_dim + kStep) * sizeof(Column));
  const cudaError_t status = start(kernel, grid, stream, attention);
  if (status != cudaSuccess || attention.splits == 1) return status;

  const auto threads =
      static_cast<int>(round_up(std::max<int64_t>(attention.splits, layout.value_dim()), kLanes));
  const Grid rows{attention.rows * layout.heads * attention.group, threads,
                  gpu::kMaxSplits * sizeof(float)};
  return start(merge_splits, rows, stream, attention);
}

}  // namespace shardfit::cuda
