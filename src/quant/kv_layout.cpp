#include "quant/kv_layout.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "quant/half.h"

namespace shardfit {
namespace {

// Where one token's key or value lies within a head.
struct Part {
  uint64_t offset;
  int64_t stride;
  uint64_t scale_offset;
};

Part key_part(const KvLayout& layout, int64_t slot) {
  return {slot * layout.element_bytes(), kPageTokens,
          layout.scales_offset() + slot * sizeof(float)};
}

Part value_part(const KvLayout& layout, int64_t slot) {
  return {layout.values_offset() + slot * layout.head_dim * layout.element_bytes(), 1,
          layout.value_scales_offset() + slot * sizeof(float)};
}

// A NaN or infinity makes the scale NaN, so that quantization never hides it.
float int8_scale(const float* values, int64_t count) {
  float largest = std::numeric_limits<float>::min() * 127;
  float zero_if_finite = 0;
  for (int64_t i = 0; i < count; ++i) {
    largest = std::max(largest, std::abs(values[i]));
    zero_if_finite += values[i] * 0;
  }
  return largest / 127 + zero_if_finite;
}

void store(const KvLayout& layout, std::byte* head, const Part& part, const float* values) {
  const int64_t count = layout.head_dim;
  if (layout.encoding == KvEncoding::f32) {
    auto* stored = reinterpret_cast<float*>(head + part.offset);
    for (int64_t i = 0; i < count; ++i) stored[i * part.stride] = values[i];
  } else if (layout.encoding == KvEncoding::bf16) {
    auto* stored = reinterpret_cast<uint16_t*>(head + part.offset);
    for (int64_t i = 0; i < count; ++i) stored[i * part.stride] = to_bf16(values[i]);
  } else {
    auto* stored = reinterpret_cast<int8_t*>(head + part.offset);
    const float scale = int8_scale(values, count);
    *reinterpret_cast<float*>(head + part.scale_offset) = scale;
    for (int64_t i = 0; i < count; ++i) {
      stored[i * part.stride] = static_cast<int8_t>(std::lrint(values[i] / scale));
    }
  }
}

void load(const KvLayout& layout, const std::byte* head, const Part& part, float* values) {
  const std::byte* stored = head + part.offset;
  for (int64_t i = 0; i < layout.head_dim; ++i) {
    const int64_t at = i * part.stride;
    if (layout.encoding == KvEncoding::f32) {
      values[i] = reinterpret_cast<const float*>(stored)[at];
    } else if (layout.encoding == KvEncoding::bf16) {
      values[i] = from_bf16(reinterpret_cast<const uint16_t*>(stored)[at]);
    } else {
      values[i] = static_cast<float>(reinterpret_cast<const int8_t*>(stored)[at]) *
                  *reinterpret_cast<const float*>(head + part.scale_offset);
    }
  }
}

}  // namespace

void store_kv(const KvLayout& layout, std::byte* head, int64_t slot, const float* key,
              const float* value) {
  store(layout, head, key_part(layout, slot), key);
  if (layout.latent_dim == 0) store(layout, head, value_part(layout, slot), value);
}

void load_kv(const KvLayout& layout, const std::byte* head, int64_t slot, float* key,
             float* value) {
  load(layout, head, key_part(layout, slot), key);
  if (layout.latent_dim == 0) return load(layout, head, value_part(layout, slot), value);
  std::copy_n(key, layout.latent_dim, value);
}

}  // namespace shardfit
