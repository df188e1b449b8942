// Matmuls that quantize their input and accumulate in integers. Highway compiles this file once for
// each instruction set.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "device/cpu/kernels.h"
#include "device/cpu/targets.h"
#include "quant/cpu_workspace.h"
#include "quant/half.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/rounded.cpp"
#include <hwy/foreach_target.h>  // NOLINT(bugprone-suspicious-include)

#include <hwy/highway.h>

#if HWY_TARGET & SHARDFIT_TARGETS

HWY_BEFORE_NAMESPACE();
namespace shardfit::cpu::HWY_NAMESPACE {
namespace {

// Each part builds on those above it.
#include "device/cpu/simd-inl.h"

#include "device/cpu/integer_products-inl.h"
#include "device/cpu/product-inl.h"
#include "device/cpu/scales-inl.h"

#include "device/cpu/panel-inl.h"
#include "device/cpu/rounded_input-inl.h"

#include "device/cpu/rounded_direct-inl.h"
#include "device/cpu/rounded_panel-inl.h"

}  // namespace

void round_input(const op::Linear& linear, const Team& team, Range rows) {
  const Planes planes(linear.weight);
  const QuantizedRow layout(planes.matrix);
  const auto round = bits_of(planes.matrix.encoding) == 4 ? round_row<4> : round_row<8>;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    round(host_row(linear.in, team.call.launch.first_input_row(linear) + row), planes, layout,
          team.staged + row * layout.bytes);
  }
}

void multiply_rounded(const op::Linear& linear, const Team& team) {
  using enum Encoding;
  const Product product(linear, team);
  const Planes planes(linear.weight);
  const RoundedInput input{team.staged, QuantizedRow(planes.matrix), group_shift(planes.matrix)};
  with_encoding<e2m1, int8, uint8, uint4>(planes.matrix.encoding, [&](auto encoding) HWY_ATTR {
    if (product.tokens > kMaxGemvRows) {
      return multiply_by_panels<encoding()>(linear, product, planes, input, team);
    }
    const Range columns = my_columns(product, team);
    multiply_directly<encoding()>(product, planes, input, columns);
    finish(linear, {0, product.tokens}, columns);
  });
}

}  // namespace shardfit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
