#include "device/selftest/random_weight.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "quant/small_floats.h"

namespace shardfit {
namespace {

constexpr float kGlobalScale = 600;

// Converts a float to `type` by truncation, which is good enough for test data.
uint32_t bits_near(float value, ScaleType type) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const auto downcast_bits = [&](float rebias, int width, int dropped) {
    return (bits >> 31 << (width - 1)) |
           std::bit_cast<uint32_t>(std::abs(value) * rebias) >> dropped;
  };
  switch (type) {
    case ScaleType::f16:
      return downcast_bits(0x1p-112F, 16, 13);
    case ScaleType::bf16:
      return bits >> 16;
    case ScaleType::e4m3:
      return downcast_bits(0x1p-120F, 8, 20);
    case ScaleType::e8m0:
      return bits >> 23;
    default:
      return bits;
  }
}

void store(const std::vector<float>& values, ScaleType type, std::byte* to) {
  for (const float value : values) {
    const uint32_t bits = bits_near(value, type);
    std::memcpy(to, &bits, bytes_of(type));
    to += bytes_of(type);
  }
}

}  // namespace

std::vector<float> random_floats(int64_t count, float spread, std::minstd_rand& random) {
  std::vector<float> values(count);
  for (float& value : values) value = spread * (static_cast<float>(random()) * 0x1p-30F - 1);
  return values;
}

std::vector<std::byte> random_weight(const Matrix& matrix, float spread, std::minstd_rand& random) {
  std::vector<std::byte> packed(matrix.bytes(), std::byte{0xff});
  const auto plane = [&](Plane which) { return &packed[matrix.offset(which)]; };
  const Encoding encoding = matrix.encoding;
  if (!is_quantized(encoding)) {
    const ScaleType type = encoding == Encoding::f32   ? ScaleType::f32
                           : encoding == Encoding::f16 ? ScaleType::f16
                                                       : ScaleType::bf16;
    store(random_floats(matrix.rows * matrix.columns, spread, random), type, packed.data());
    return packed;
  }

  std::generate_n(packed.data(), matrix.bytes(Plane::codes), [&] {
    const auto code = static_cast<uint8_t>(random() >> 8);
    return static_cast<std::byte>(encoding == Encoding::e4m3 && is_e4m3_nan(code) ? 0 : code);
  });
  const Scaling& scaling = matrix.scaling;
  const int half_range = 1 << (bits_of(encoding) - 1);
  const auto largest = static_cast<float>(encoding == Encoding::e4m3 ? 448 : half_range);
  const auto blocks = static_cast<int64_t>(matrix.bytes(Plane::scales) / bytes_of(scaling.type));
  store(random_floats(blocks, spread / largest * (scaling.has_global_scale ? kGlobalScale : 1),
                      random),
        scaling.type, plane(Plane::scales));
  if (scaling.zero_points) {
    std::generate_n(plane(Plane::zero_points), blocks, [&] {
      return static_cast<std::byte>((random() >> 8) % (2UL * half_range) - half_range);
    });
  }
  if (scaling.act_order) {
    std::vector<int32_t> order(matrix.columns);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), random);
    std::memcpy(plane(Plane::permutation), order.data(), matrix.bytes(Plane::permutation));
  }
  if (scaling.has_global_scale) store({kGlobalScale}, ScaleType::f32, plane(Plane::global_scale));
  return packed;
}

}  // namespace shardfit
