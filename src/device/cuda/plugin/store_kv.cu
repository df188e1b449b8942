// The kernels for RoPE, and for writing keys and values into the KV cache with RoPE fused in.

#include <cfloat>

#include "device/cuda/plugin/threads.cuh"
#include "quant/half.h"

namespace shardfit::cuda {
namespace {

/// One head of one token. RoPE rotates its first `2 * half` values.
struct Head {
  const float* values;
  int count;
  const float* angles = nullptr;
  int half = 0;

  __device__ Head with_rope(const call::RopeAngles& by, int row) const {
    return {values, count, by.table + int64_t{row} * by.rotary_dim, by.rotary_dim / 2};
  }

  __device__ float operator[](int i) const {
    if (i >= 2 * half) return values[i];
    return i < half ? values[i] * angles[i] - values[i + half] * angles[half + i]
                    : values[i] * angles[i - half] + values[i - half] * angles[i];
  }
};

__device__ void write_head(const Head& head, float* out) {
  for (int i = lane(); i < head.count; i += kLanes) out[i] = head[i];
}

__global__ void rotate_heads(const __grid_constant__ call::Rope rope) {
  const int row = warp_in_grid() / (rope.width / rope.head_dim);
  if (row >= rope.rows) return;
  const int64_t start = int64_t{warp_in_grid()} * rope.head_dim;
  write_head(Head{rope.in + start, rope.head_dim}.with_rope(rope.angles, row), rope.out + start);
}

// This must round exactly as `store_kv` does, because the CPU may decode from a KV cache that a GPU
// filled.
__device__ void store_head(const Head& head, KvEncoding encoding, std::byte* first, int stride,
                           float* stored_scale) {
  const int count = head.count;
  float scale = 0;
  if (encoding == KvEncoding::int8) {
    float largest = FLT_MIN * 127;
    float zero_if_finite = 0;
    for (int i = lane(); i < count; i += kLanes) {
      largest = fmaxf(largest, fabsf(head[i]));
      zero_if_finite += head[i] * 0;
    }
    scale = warp_reduce(largest, Max()) / 127 + warp_reduce(zero_if_finite, Sum());
    if (lane() == 0) *stored_scale = scale;
  }
  for (int i = lane(); i < count; i += kLanes) {
    if (encoding == KvEncoding::f32) {
      reinterpret_cast<float*>(first)[i * stride] = head[i];
    } else if (encoding == KvEncoding::bf16) {
      reinterpret_cast<uint16_t*>(first)[i * stride] = to_bf16(head[i]);
    } else {
      reinterpret_cast<int8_t*>(first)[i * stride] =
          static_cast<int8_t>(__float2int_rn(head[i] / scale));
    }
  }
}

constexpr int warps_per_token(const call::StoreKv& store) {
  return store.query_heads + 2 * static_cast<int>(store.cache.layout.heads);
}

// A warp takes one head of a token's queries, keys or values.
__global__ void store_kv_heads(const __grid_constant__ call::StoreKv store) {
  const int row = warp_in_grid() / warps_per_token(store);
  if (row >= store.rows) return;
  const KvLayout& layout = store.cache.layout;
  const auto head_dim = static_cast<int>(layout.head_dim);
  const int task = warp_in_grid() % warps_per_token(store);
  if (task < store.query_heads) {
    const int64_t start = (int64_t{row} * store.query_heads + task) * head_dim;
    return write_head(Head{store.queries + start, head_dim}.with_rope(store.angles, row),
                      store.rotated_queries + start);
  }

  const int head = (task - store.query_heads) / 2;
  const int64_t start = (row * layout.heads + head) * head_dim;
  const TokenRecord token = store.cache.tokens[row];
  const int slot = token.position % int{kPageTokens};
  std::byte* page = store.cache.head(store.cache.sequence_key(token), token.position, head);
  float* scales = reinterpret_cast<float*>(page + layout.scales_offset());
  if ((task - store.query_heads) % 2 == 0) {
    store_head(Head{store.keys + start, head_dim}.with_rope(store.angles, row), layout.encoding,
               page + slot * layout.element_bytes(), kPageTokens, scales + slot);
  } else if (layout.latent_dim == 0) {
    store_head({store.values + start, head_dim}, layout.encoding,
               page + layout.values_offset() + slot * head_dim * layout.element_bytes(), 1,
               scales + kPageTokens + slot);
  }
}

}  // namespace

cudaError_t launch(const call::Rope& rope, cudaStream_t stream) {
  const Grid grid = grid_for_warps(int64_t{rope.rows} * (rope.width / rope.head_dim));
  return start(rotate_heads, grid, stream, rope);
}

cudaError_t launch(const call::StoreKv& store, cudaStream_t stream) {
  const Grid grid = grid_for_warps(int64_t{store.rows} * warps_per_token(store));
  return start(store_kv_heads, grid, stream, store);
}

}  // namespace shardfit::cuda
