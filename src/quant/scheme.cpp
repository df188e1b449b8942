#include "quant/scheme.h"

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "base/error.h"
#include "base/strings.h"

namespace shardfit {
namespace {

using Inputs = Scheme::Inputs;

// Smaller groups spend more on scales than a wider code would cost.
constexpr int64_t kSmallestGroup = 8;
constexpr int64_t kSmallestFallback = 16;
constexpr int64_t kSmallestShared = 32;
constexpr int64_t kLargestGroup = 65536;

constexpr std::array kPresets = {
    Scheme{"W2A16", Encoding::uint2, 128},
    Scheme{"W3A16", Encoding::uint3, 128},
    Scheme{"W4A16", Encoding::uint4, 128},
    Scheme{.name = "W4A16_ASYM", .encoding = Encoding::uint4, .group = 128, .zero_points = true},
    Scheme{"W5A16", Encoding::uint5, 128},
    Scheme{"W6A16", Encoding::uint6, 128},
    Scheme{"W8A16", Encoding::uint8, 128},
    Scheme{"W2A8", Encoding::uint2, 128, Inputs::int8_per_token},
    Scheme{"W3A8", Encoding::uint3, 128, Inputs::int8_per_token},
    Scheme{"W4A8", Encoding::uint4, 128, Inputs::int8_per_token},
    Scheme{"W5A8", Encoding::uint5, 128, Inputs::int8_per_token},
    Scheme{"W6A8", Encoding::uint6, 128, Inputs::int8_per_token},
    Scheme{"W4AFP8", Encoding::uint4, 128, Inputs::e4m3_per_token},
    Scheme{"W8A8", Encoding::int8, kWholeRow, Inputs::int8_per_token},
    Scheme{"INT8", Encoding::int8, kWholeRow, Inputs::int8_per_token},
    Scheme{"FP8_DYNAMIC", Encoding::e4m3, kWholeRow, Inputs::e4m3_per_token},
    Scheme{.name = "FP8_BLOCK",
           .encoding = Encoding::e4m3,
           .group = 128,
           .inputs = Inputs::e4m3_per_group,
           .square_blocks = true},
    Scheme{"MXFP8A16", Encoding::e4m3, 32, Inputs::exact, ScaleType::e8m0},
    Scheme{"MXFP4A16", Encoding::e2m1, 32, Inputs::exact, ScaleType::e8m0},
    Scheme{"NVFP4A16", Encoding::e2m1, 16, Inputs::exact, ScaleType::e4m3},
};

/// An unsupported preset of compressed-tensors, with the nearest supported one.
struct UnsupportedPreset {
  std::string_view name;
  std::string_view reason;
  std::string_view nearest;
};
constexpr std::string_view kNeedsCalibration =
    "needs calibration data for the scales of its activations";
constexpr std::string_view kUnsupportedActivations =
    "quantizes activations in a way that is not supported";
constexpr std::string_view kUnsupportedWidth = "has a width that is not supported";
constexpr std::array<UnsupportedPreset, 12> kUnsupportedPresets = {{
    {"FP8", kNeedsCalibration, "FP8_DYNAMIC"},
    {"NVFP4", kUnsupportedActivations, "NVFP4A16"},
    {"MXFP4", kUnsupportedActivations, "MXFP4A16"},
    {"MXFP4XFP8", kUnsupportedActivations, "MXFP4A16"},
    {"MXFP8", kUnsupportedActivations, "MXFP8A16"},
    {"W2A4", kUnsupportedActivations, "W2A8"},
    {"W3A4", kUnsupportedActivations, "W3A8"},
    {"W4A4", kUnsupportedActivations, "W4A8"},
    {"MXFP6A16", kUnsupportedWidth, "MXFP8A16"},
    {"MXFP6A8", kUnsupportedWidth, "MXFP8A16"},
    {"W7A16", kUnsupportedWidth, "W8A16"},
    {"W7A8", kUnsupportedWidth, "W8A8"},
}};

int64_t dividing_group(int64_t wanted, int64_t columns) {
  if (wanted == kWholeRow) return columns;
  if (columns % wanted == 0) return wanted;
  const int64_t shared =
      std::min<int64_t>(std::bit_floor(static_cast<uint64_t>(wanted)), columns & -columns);
  return shared >= kSmallestFallback ? shared : columns;
}

ScaleType scale_type_of(Encoding original) {
  if (original == Encoding::f32) return ScaleType::f32;
  return original == Encoding::f16 ? ScaleType::f16 : ScaleType::bf16;
}

Scheme with_group(Scheme scheme, int64_t group) {
  if (group == 0 || group == scheme.group) return scheme;
  if (scheme.square_blocks) {
    scheme.group = check_in_range("--group-size", group, kSmallestGroup, 256);
  } else if (scheme.encoding < Encoding::int8) {
    fail("{} has groups of a fixed size; leave out --group-size", scheme.name);
  } else if (group == kWholeRow || (group >= kSmallestGroup && group <= kLargestGroup)) {
    scheme.group = group;
  } else {
    fail("--group-size is {}, but must be from {} to {}, or -1 for whole rows", group,
         kSmallestGroup, kLargestGroup);
  }
  return scheme;
}

}  // namespace

Scheme Scheme::fitted_to(int64_t columns) const {
  Scheme result = *this;
  if (encoding < Encoding::int8 || group == kWholeRow) return result;
  const int64_t fitted = dividing_group(group, columns);
  if (fitted >= kSmallestShared && group % fitted == 0) result.group = fitted;
  return result;
}

Matrix Scheme::matrix_for(const Matrix& original) const {
  const int64_t fitted = square_blocks ? group : dividing_group(group, original.columns);
  if (scale_type && fitted != group) return original;
  return {encoding,
          original.rows,
          original.columns,
          {.type = scale_type.value_or(scale_type_of(original.encoding)),
           .block_rows = square_blocks ? group : 1,
           .group = fitted,
           .zero_points = zero_points,
           .has_global_scale = scale_type == ScaleType::e4m3}};
}

int64_t Scheme::input_group(int64_t columns) const {
  return dividing_group(inputs == Inputs::e4m3_per_group ? group : kWholeRow, columns);
}

Scheme find_scheme(std::string_view name, int64_t group_size, std::string_view flag) {
  const auto is_named = [&](const auto& entry) {
    return ascii_lower(entry.name) == ascii_lower(name);
  };
  if (const auto* found = std::ranges::find_if(kPresets, is_named); found != kPresets.end()) {
    return with_group(*found, group_size);
  }
  if (const auto* found = std::ranges::find_if(kUnsupportedPresets, is_named);
      found != kUnsupportedPresets.end()) {
    fail("{} {} {}; use {}", flag, found->name, found->reason, found->nearest);
  }
  fail("{} is {}, but must be one of {}", flag, quote(name), scheme_names());
}

std::string scheme_names() {
  std::vector<std::string> names;
  names.reserve(kPresets.size());
  for (const Scheme& scheme : kPresets) names.emplace_back(scheme.name);
  return join(names, ", ");
}

}  // namespace shardfit
