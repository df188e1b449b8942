// Tests of the quantization schemes and of round-to-nearest weight quantization.

#include "quant/quantize.h"

#include <hwy/targets.h>

#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "base/strings.h"
#include "quant/small_floats.h"
#include "support/scratch.h"

namespace shardfit {
namespace {

using test::error_of;
using testing::ElementsAre;
using testing::HasSubstr;
using Bytes = std::vector<std::byte>;

Scheme scheme_named(std::string_view name, int64_t group = 0) {
  return find_scheme(trim(name), group, "--scheme");
}

std::vector<Scheme> all_schemes() {
  const std::string names = scheme_names();
  std::vector<Scheme> schemes = {scheme_named("W3A16", 24), scheme_named("FP8_BLOCK", 12)};
  for (const std::string_view name : split(names, ',')) schemes.push_back(scheme_named(name));
  return schemes;
}

std::vector<float> random_weights(int64_t count, float spread = 0.02F) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal(0, spread);
  std::vector<float> weights(count);
  for (float& weight : weights) weight = normal(random);
  return weights;
}

struct Quantized {
  Quantized(const Scheme& scheme, const FloatRows& rows, int threads = 1, float largest = 0)
      : matrix(scheme.matrix_for(rows.matrix)), packed(matrix.bytes()) {
    ThreadPool pool(threads);
    quant_error = quantize(
        scheme, rows, packed.data(), pool,
        largest > 0 || !matrix.scaling.has_global_scale ? largest : largest_magnitude(rows));
  }

  std::vector<float> decoded() const {
    std::vector<float> values(matrix.rows * matrix.columns);
    decode_tile(matrix, packed.data(), {0, matrix.rows}, {0, matrix.columns}, values.data());
    return values;
  }
  Bytes plane(Plane which, Range rows) const {
    const Range extent = matrix.extent(which, rows);
    if (extent.empty()) return {};
    const std::byte* start = packed.data() + matrix.offset(which);
    return {start + extent.begin, start + extent.end};
  }

  Matrix matrix;
  Bytes packed;
  QuantError quant_error;
};

FloatRows rows_of(const std::vector<float>& weights, int64_t columns) {
  return {{Encoding::f32, std::ssize(weights) / columns, columns},
          reinterpret_cast<const std::byte*>(weights.data()),
          "a.weight"};
}

TEST(Scheme, GroupsShrinkToDivideARow) {
  const auto group = [](const Scheme& scheme, int64_t columns) {
    return scheme.matrix_for({Encoding::bf16, 1, columns}).scaling.group;
  };
  const Scheme scheme = scheme_named("w4a16");
  EXPECT_EQ(group(scheme, 1536), 128);
  EXPECT_EQ(group(scheme, 576), 64);
  EXPECT_EQ(group(scheme, 48), 16);
  EXPECT_EQ(group(scheme, 200), 200);
  EXPECT_EQ(group(scheme.fitted_to(576), 1536), 64);
  EXPECT_EQ(group(scheme.fitted_to(48).fitted_to(100), 1536), 128);
  EXPECT_EQ(group(scheme_named("FP8_BLOCK"), 576), 128);
  EXPECT_EQ(scheme_named("MXFP4A16").matrix_for({Encoding::bf16, 1, 48}).encoding, Encoding::bf16);
}

TEST(Quantize, RaggedFp8BlocksRoundTrip) {
  std::vector<float> weights(130 * 200, 448);
  weights.back() = 896;
  const Quantized result(scheme_named("FP8_BLOCK"), rows_of(weights, 200));
  std::vector<float> scales(4);
  std::memcpy(scales.data(), result.plane(Plane::scales, {0, 130}).data(), 16);
  EXPECT_THAT(scales, ElementsAre(1, 1, 1, 2));
  EXPECT_EQ(result.decoded(), weights);
}

TEST(Quantize, Mxfp4OfSixes) {
  const Quantized result(scheme_named("MXFP4A16"), rows_of(std::vector<float>(32, 6), 32));
  EXPECT_THAT(result.plane(Plane::scales, {0, 1}), ElementsAre(std::byte{127}));
  EXPECT_EQ(result.plane(Plane::codes, {0, 1}), Bytes(16, std::byte{0x77}));
}

TEST(Quantize, ZerosAmongSmallWeightsStayZeros) {
  for (const float spread : {1e-4F, 1e-30F, 1e-42F, 1e30F}) {
    std::vector<float> weights = random_weights(136 * 128, spread);
    std::fill_n(weights.begin(), 128 * 128, 0);
    for (const Scheme& scheme : all_schemes()) {
      SCOPED_TRACE(scheme.name);
      const std::vector<float> decoded = Quantized(scheme, rows_of(weights, 128)).decoded();
      EXPECT_EQ(std::count(decoded.begin(), decoded.begin() + 128 * 128, 0), 128 * 128);
      EXPECT_TRUE(std::ranges::all_of(decoded, [](float value) { return std::isfinite(value); }));
    }
  }
}

TEST(Quantize, ReportsTheErrorOfWhatItStored) {
  for (const int64_t columns : {1, 37, 96, 320}) {
    const std::vector<float> weights = random_weights(13 * columns);
    for (const Scheme& scheme : all_schemes()) {
      SCOPED_TRACE(std::string(scheme.name) + " " + std::to_string(columns));
      if (!is_quantized(scheme.matrix_for(rows_of(weights, columns).matrix).encoding)) continue;
      const Quantized result(scheme, rows_of(weights, columns));
      const std::vector<float> decoded = result.decoded();
      QuantError sums;
      for (size_t i = 0; i < weights.size(); ++i) {
        sums += {std::pow(weights[i] - decoded[i], 2), std::pow(weights[i], 2)};
      }
      EXPECT_NEAR(result.quant_error.squared_error, sums.squared_error,
                  1e-4 * sums.squared_error + 1e-15);
      EXPECT_NEAR(result.quant_error.squared_weights, sums.squared_weights,
                  1e-4 * sums.squared_weights);
      // Each bit halves the error. FP8 is held to the bound of six bits.
      const int bits = scheme.encoding == Encoding::e4m3 ? 6 : bits_of(scheme.encoding);
      EXPECT_LT(std::sqrt(sums.squared_error / sums.squared_weights), 2.2 / (1 << bits));
    }
  }
}

/// Each run of 128 weights starts with an outlier, of either sign.
std::vector<float> weights_with_outliers(float outlier) {
  std::vector<float> weights = random_weights(64 * 128, 1);
  for (size_t i = 0; i < weights.size(); i += 128) weights[i] = i % 256 == 0 ? outlier : -outlier;
  return weights;
}

double mean_outlier_ratio(const std::vector<float>& weights, const std::vector<float>& decoded) {
  double sum = 0;
  for (size_t i = 0; i < weights.size(); i += 128) sum += decoded[i] / weights[i];
  return sum * 128 / static_cast<double>(weights.size());
}

TEST(Quantize, OutliersAreNotClipped) {
  const std::vector<float> weights = weights_with_outliers(6.3F);
  for (const char* name : {"W2A16", "W3A16", "W4A16", "W4A16_ASYM", "W8A8"}) {
    const Quantized result(scheme_named(name), rows_of(weights, 128));
    EXPECT_NEAR(mean_outlier_ratio(weights, result.decoded()), 1, 0.02) << name;
  }
}

TEST(Quantize, ImportanceOfColumnsReplacesThatOfOutliers) {
  const std::vector<float> weights = weights_with_outliers(6.3F);
  const std::vector<float> importance(128, 1);  // This asks for the least squared error.
  FloatRows rows = rows_of(weights, 128);
  rows.importance = importance.data();
  EXPECT_LT(mean_outlier_ratio(weights, Quantized(scheme_named("W4A16"), rows).decoded()), 0.95);
}

TEST(Quantize, BytesDependOnNeitherThreadsRowBlocksNorInstructionSet) {
  constexpr int64_t kRows = 391;
  constexpr int64_t kColumns = 192;
  std::vector<uint16_t> weights;
  for (const float weight : random_weights(kRows * kColumns)) weights.push_back(to_bf16(weight));
  const FloatRows all{{Encoding::bf16, kRows, kColumns},
                      reinterpret_cast<const std::byte*>(weights.data())};
  for (const Scheme& scheme : all_schemes()) {
    SCOPED_TRACE(scheme.name);
    const Quantized whole(scheme, all);
    EXPECT_EQ(Quantized(scheme, all, 3).packed, whole.packed);

    const Range last{384, kRows};
    const Quantized piece(scheme,
                          {all.matrix.slice(last), all.bytes + last.begin * all.matrix.row_bytes()},
                          1, largest_magnitude(all));
    for (const Plane plane : kPlanes) {
      EXPECT_EQ(piece.plane(plane, {0, last.size()}), whole.plane(plane, last));
    }
    for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
      hwy::SetSupportedTargetsForTest(target | HWY_STATIC_TARGET);
      EXPECT_EQ(Quantized(scheme, all).packed, whole.packed) << hwy::TargetName(target);
    }
    hwy::SetSupportedTargetsForTest(0);
  }
}

TEST(Quantize, RefusesWeightsThatAreNotFinite) {
  for (const float bad : {NAN, INFINITY, -INFINITY}) {
    for (const Scheme& scheme : all_schemes()) {
      std::vector<float> weights = random_weights(11 * 96);
      weights[9 * 96 + 50] = bad;
      EXPECT_THAT(error_of([&] { Quantized(scheme, rows_of(weights, 96), 2, 1); }),
                  HasSubstr("a.weight"));
      EXPECT_THAT(error_of([&] { largest_magnitude(rows_of(weights, 96)); }), HasSubstr("NaN"));
    }
  }
}

}  // namespace
}  // namespace shardfit
