// The quantized weight layouts and activation quantization settings that the op tests use on every
// device.
#pragma once

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "quant/matrix.h"
#include "quant/op_params.h"

namespace shardfit::test {

constexpr Encoding kQuantized[] = {Encoding::e4m3,  Encoding::e2m1,  Encoding::int8,
                                   Encoding::uint8, Encoding::uint6, Encoding::uint5,
                                   Encoding::uint4, Encoding::uint3, Encoding::uint2};

inline std::string describe(const Matrix& matrix, int64_t tokens, bool quantize_activations) {
  return testing::PrintToString(std::tuple(static_cast<int>(matrix.encoding), matrix.rows,
                                           matrix.columns, matrix.scaling.group, tokens,
                                           quantize_activations));
}

/// Returns every kind of layout for one encoding: first the common ones, then ragged ones.
inline std::vector<Matrix> quantized_matrices(Encoding encoding) {
  using enum ScaleType;
  return {
      {encoding, 19, 576, {.type = bf16, .group = 64}},
      {encoding, 70, 256, {.type = f16, .group = 128, .zero_points = true}},
      {encoding, 33, 384, {.type = f16, .group = 128, .zero_points = true, .act_order = true}},
      {encoding, 40, 288, {.type = e8m0, .group = 32}},
      {encoding, 35, 176, {.type = e4m3, .group = 16, .has_global_scale = true}},
      {encoding, 17, 320, {.type = bf16, .group = 320}},
      {encoding, 37, 96, {.type = f32, .block_rows = 37, .group = 96, .zero_points = true}},
      {encoding, 130, 208, {.type = f32, .block_rows = 128, .group = 128, .skipped_rows = 100}},
      {encoding, 1, 1, {}},
      {encoding, 3, 7, {.type = f16, .group = 2, .act_order = true}},
      {encoding, 37, 67, {.type = e8m0, .block_rows = 3, .group = 32, .skipped_rows = 2}},
      {encoding,
       21,
       203,
       {.type = bf16, .group = 203, .zero_points = true, .has_global_scale = true}},
      {encoding, 18, 240, {.type = f32, .group = 48, .zero_points = true}},
      {encoding, 9, 150, {.type = e4m3, .group = 20, .has_global_scale = true}},
      // These are long enough to be split into K blocks, which start inside a group.
      {encoding, 17, 2600, {.type = f32, .group = 1024, .zero_points = true}},
      {encoding, 5, 2112, {.type = bf16, .group = 2112}},
  };
}

inline std::vector<ActivationQuant> input_quant_configs() {
  using enum ActivationQuant::Scope;
  std::vector<ActivationQuant> all;
  for (const auto codes : {ActivationQuant::Codes::e4m3, ActivationQuant::Codes::int8}) {
    for (const auto scope : {group, token, sequence, fixed}) {
      for (const bool symmetric : {true, false}) all.push_back({codes, scope, 32, symmetric});
    }
  }
  all.push_back({.scope = group, .group = 128, .power_of_two = true});
  return all;
}

}  // namespace shardfit::test
