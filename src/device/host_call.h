#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "device/held.h"
#include "device/ops.h"

namespace shardfit {

/// On the host, a buffer's handle is its address.
inline Buffer host_buffer(std::byte* address) {
  return Buffer{reinterpret_cast<uintptr_t>(address)};
}

template <typename T = std::byte>
T* host_address(const Region& region) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<T*>(reinterpret_cast<std::byte*>(region.buffer) + region.offset);
}

inline std::span<std::byte> host_bytes(const Region& region) {
  return {host_address(region), region.bytes};
}

inline float* host_row(const Operand& operand, int64_t row) {
  return host_address<float>(operand.region) + row * operand.width;
}

/// One element of a vector.
inline float host_value(const Weight& weight, int64_t index) {
  float value = 0;
  decode_tile(weight.matrix, host_address(weight.region), {0, 1}, {index, index + 1}, &value);
  return value;
}

/// The row's cosines, then its sines.
inline const float* host_angles(const op::Rope& rope, int64_t row) {
  return host_address<float>(rope.angles) + row * rope.rotated;
}

/// The row of the token that came `age` before this one.
inline float* host_history(const op::Convolve& convolution, const TokenRecord& token, int64_t age) {
  return host_address<float>(convolution.history) +
         convolution.history_row(token.sequence, token.position - age) * convolution.in.width;
}

inline float* host_state(const op::Delta& delta, int64_t sequence, int64_t head) {
  return host_address<float>(delta.states) + sequence * delta.heads.floats() +
         head * delta.heads.head_floats();
}

/// One call, as host code reads it.
struct HostCall {
  CallRegions regions;
  Launch launch;

  int64_t rows(const Operand& operand) const { return launch.count(operand.rows); }
  const TokenRecord& token(int64_t row) const {
    return host_address<TokenRecord>(regions.tokens)[row];
  }
  int64_t output_token(int64_t row) const { return host_address<int32_t>(regions.outputs)[row]; }
  bool same_sequence(int64_t row, int64_t other) const {
    return token(row).sequence == token(other).sequence;
  }
  /// Negative if the table lacks the token's entry.
  int64_t table_row(const op::Embed& embed, int64_t row) const {
    const int64_t index =
        index_among(embed.held, embed.by_position ? token(row).position : token(row).id);
    return embed.gathered && index >= 0 ? row : index;
  }
  /// One head of the page that holds `position` in the token's sequence.
  std::byte* cached_head(const op::Attention& attention, const TokenRecord& record,
                         int64_t position, int64_t head) const {
    const int32_t page =
        attention.ring_pages > 0
            ? ring_page(attention.ring_pages, record.sequence, static_cast<int32_t>(position))
            : host_address<int32_t>(
                  regions.page_tables)[record.page_table + position / kPageTokens];
    return host_address(attention.cache) + attention.layout.head_offset(page, head);
  }
};

}  // namespace shardfit
