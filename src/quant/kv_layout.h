// The memory layout of the paged KV cache, which all devices share.

#pragma once

#include <cstddef>
#include <cstdint>

namespace shardfit {

/// Element type of the KV cache. The 16-bit type is bf16, because no activation overflows its
/// range. With int8, keys and values have separate scales, per token and head.
enum class KvEncoding { f32, bf16, int8 };

constexpr int64_t kPageTokens = 16;

/// One layer's KV cache is an array of pages. A page holds, for each head in turn:
///
///     keys          [head_dim][kPageTokens]   so that one vector holds many tokens' scores
///     values        [kPageTokens][head_dim]
///     key scales    [kPageTokens] floats      int8 only
///     value scales  [kPageTokens] floats      int8 only
///
/// An MLA cache holds only keys and their scales, because each value is the first `latent_dim`
/// elements of its key.
struct KvLayout {
  KvEncoding encoding = KvEncoding::f32;
  int64_t heads = 0;
  int64_t head_dim = 0;
  int64_t latent_dim = 0;  ///< Length of a value in an MLA cache, or 0 without MLA.

  constexpr int64_t value_dim() const { return latent_dim > 0 ? latent_dim : head_dim; }

  constexpr uint64_t element_bytes() const {
    return encoding == KvEncoding::f32 ? 4 : encoding == KvEncoding::bf16 ? 2 : 1;
  }
  constexpr uint64_t values_offset() const { return head_dim * kPageTokens * element_bytes(); }
  constexpr uint64_t scales_offset() const { return (latent_dim > 0 ? 1 : 2) * values_offset(); }
  constexpr uint64_t value_scales_offset() const {
    return scales_offset() + (latent_dim > 0 ? 0 : kPageTokens * sizeof(float));
  }
  constexpr uint64_t head_bytes() const {
    return encoding == KvEncoding::int8 ? value_scales_offset() + kPageTokens * sizeof(float)
                                        : scales_offset();
  }
  constexpr uint64_t page_bytes() const { return heads * head_bytes(); }
  constexpr uint64_t head_offset(int64_t page, int64_t head) const {
    return page * page_bytes() + head * head_bytes();
  }
};

/// Returns the page that holds `position` in a sliding-window layer. Such a layer has no page
/// table: each sequence has its own ring buffer of pages.
constexpr int32_t ring_page(int32_t ring_pages, int32_t sequence, int32_t position) {
  return sequence * ring_pages + position / int32_t{kPageTokens} % ring_pages;
}

/// Converts one token's key and value to the cache's type, and stores them in one head of a page.
/// `slot` is the token's index within the page.
void store_kv(const KvLayout& layout, std::byte* head, int64_t slot, const float* key,
              const float* value);
void load_kv(const KvLayout& layout, const std::byte* head, int64_t slot, float* key, float* value);

}  // namespace shardfit
