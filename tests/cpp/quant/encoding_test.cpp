// Tests of the 16-bit float conversions, tile decoding and the KV cache layout.

#include <gmock/gmock.h>

#include <cmath>
#include <limits>
#include <vector>

#include "quant/half.h"
#include "quant/kv_layout.h"
#include "quant/matrix.h"

namespace shardfit {
namespace {

TEST(Half, EveryF16DecodesAsTheStandardDefines) {
  for (int bits = 0; bits < 0x10000; ++bits) {
    const int exponent = (bits >> 10) & 31;
    const int fraction = bits & 1023;
    const float decoded = from_f16(bits);
    if (exponent == 31 && fraction != 0) {
      ASSERT_TRUE(std::isnan(decoded));
      continue;
    }
    const double size = exponent == 31  ? std::numeric_limits<double>::infinity()
                        : exponent == 0 ? std::ldexp(fraction, -24)
                                        : std::ldexp(1024 + fraction, exponent - 25);
    ASSERT_EQ(decoded, bits >= 0x8000 ? -size : size) << bits;
  }
}

TEST(Half, Bf16RoundsTiesToEvenAndKeepsNan) {
  EXPECT_EQ(from_bf16(to_bf16(1 + 0x1p-8F)), 1);
  EXPECT_EQ(from_bf16(to_bf16(1 + 0x3p-8F)), 1 + 0x1p-6F);
  EXPECT_EQ(from_bf16(to_bf16(1 + 0x1.1p-8F)), 1 + 0x1p-7F);
  EXPECT_TRUE(std::isnan(from_bf16(to_bf16(std::bit_cast<float>(0x7f800001)))));
}

TEST(Matrix, AnyTileDecodes) {
  std::vector<uint16_t> packed(20);
  for (size_t i = 0; i < packed.size(); ++i) packed[i] = to_bf16(static_cast<float>(i));
  std::vector<float> tile(6);
  decode_tile({Encoding::bf16, 4, 5}, reinterpret_cast<std::byte*>(packed.data()), {1, 3}, {2, 5},
              tile.data());
  EXPECT_THAT(tile, testing::ElementsAre(7, 8, 9, 12, 13, 14));
}

std::vector<float> kv_round_trip(KvEncoding encoding, const std::vector<float>& values) {
  const KvLayout layout{encoding, 1, std::ssize(values)};
  std::vector<std::byte> head(layout.head_bytes());
  const std::vector<float> other(values.size(), 5);
  for (int64_t slot = 0; slot < kPageTokens; ++slot) {
    store_kv(layout, head.data(), slot, other.data(), (slot == 3 ? values : other).data());
  }
  std::vector<float> key(values.size());
  std::vector<float> value(values.size());
  load_kv(layout, head.data(), 3, key.data(), value.data());
  EXPECT_THAT(key, testing::Each(testing::FloatEq(5)));
  return value;
}

TEST(KvLayout, KeepsItsPrecisionAtAnyMagnitude) {
  for (const float size : {0.0F, 1e-20F, 1.0F, 1e30F}) {
    const std::vector<float> values = {size, -0.3F * size, 0.01F * size, 0};
    EXPECT_EQ(kv_round_trip(KvEncoding::f32, values), values);
    for (const KvEncoding encoding : {KvEncoding::bf16, KvEncoding::int8}) {
      EXPECT_THAT(kv_round_trip(encoding, values),
                  testing::Pointwise(testing::FloatNear(size / 254), values));
    }
  }
}

TEST(KvLayout, NeverRoundsAwayWhatIsNotFinite) {
  for (const float bad : {std::nanf(""), std::numeric_limits<float>::infinity()}) {
    for (const KvEncoding encoding : {KvEncoding::bf16, KvEncoding::int8}) {
      EXPECT_FALSE(std::isfinite(kv_round_trip(encoding, {1, bad})[1]));
    }
  }
}

}  // namespace
}  // namespace shardfit
