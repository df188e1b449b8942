// Accessors that let host code (the reference and cpu devices) read operands and the inputs of a
// forward call.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "device/local_index.h"
#include "device/ops.h"
#include "quant/half.h"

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

inline float host_value(const Weight& weight, int64_t index) {
  float value = 0;
  decode_tile(weight.matrix, host_address(weight.region), {0, 1}, {index, index + 1}, &value);
  return value;
}

/// Returns the RoPE cosines of a row, which are followed by its sines.
inline const float* host_cos_sin(const op::Rope& rope, int64_t row) {
  return host_address<float>(rope.cos_sin) + row * rope.rotary_dim;
}

/// Returns the convolution's saved input from `age` positions before `token`.
inline float* host_conv_state(const op::CausalConv1d& conv, const TokenRecord& token, int64_t age) {
  return host_address<float>(conv.conv_state) +
         conv.state_row(token.sequence, token.position - age) * conv.in.width;
}

inline float* host_state(const op::GatedDeltaNet& delta, int64_t slot, int64_t head) {
  return host_address<float>(delta.states) + slot * delta.heads.floats() +
         head * delta.heads.head_floats();
}

/// Returns the routed experts of all tokens as one flat array.
inline RoutedExpert* host_routed(const Operand& routed) {
  return host_address<RoutedExpert>(routed.region);
}

/// Returns the slot of an expert's weights, or a negative number if this run skips the expert.
inline int64_t slot_of(const op::MoeFfn& moe, int64_t expert) {
  return moe.slots.bytes == 0 ? expert : host_address<int32_t>(moe.slots)[expert];
}

/// The part of the `Lanes` interface (device/lanes.h) that the host devices share.
struct HostLanes {
  template <typename T>
  static T* at(const Region& region) {
    return host_address<T>(region);
  }
  static float from_f16(uint16_t bits) { return shardfit::from_f16(bits); }
  static float from_bf16(uint16_t bits) { return shardfit::from_bf16(bits); }
};

/// One forward call whose buffers are in host memory.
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
  /// Returns the row of the embedding weight for a token, or -1 if another rank holds it.
  int64_t embedding_row(const op::Embedding& embed, int64_t row) const {
    const int64_t index =
        local_index(embed.local_rows, embed.by_position ? token(row).position : token(row).id);
    return embed.gathered && index >= 0 ? row : index;
  }
  /// Returns one KV head of the cache page that holds `position` of the token's sequence.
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
