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
#define HWY_TARGET_INCLUDE "device/cpu/integer_matmul.cpp"
#include <hwy/foreach_target.h>  // NOLINT(bugprone-suspicious-include)

#include <hwy/highway.h>

#if HWY_TARGET & SHARDFIT_TARGETS

HWY_BEFORE_NAMESPACE();
namespace shardfit::cpu::HWY_NAMESPACE {
namespace {

// Each part builds on those above it.
#include "device/cpu/simd-inl.h"

#include "device/cpu/integer_products-inl.h"
#include "device/cpu/matmul-inl.h"
#include "device/cpu/scales-inl.h"

#include "device/cpu/integer_input-inl.h"
#include "device/cpu/panel-inl.h"

#include "device/cpu/integer_gemv-inl.h"
#include "device/cpu/integer_panel-inl.h"

}  // namespace

void quantize_input(const op::Linear& linear, const WorkerContext& ctx, Range rows) {
  const Planes planes(linear.weight);
  const QuantizedRow layout(planes.matrix);
  const auto quantize_one_row =
      bits_of(planes.matrix.encoding) == 4 ? quantize_row<4> : quantize_row<8>;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    quantize_one_row(host_row(linear.in, ctx.call.launch.first_input_row(linear) + row), planes,
                     layout, ctx.staged + row * layout.bytes);
  }
}

void integer_matmul(const op::Linear& linear, const WorkerContext& ctx) {
  using enum Encoding;
  const MatmulArgs matmul(linear, ctx);
  const Planes planes(linear.weight);
  const QuantizedInput input{ctx.staged, QuantizedRow(planes.matrix), group_shift(planes.matrix)};
  with_encoding<e2m1, int8, uint8, uint4>(planes.matrix.encoding, [&](auto encoding) HWY_ATTR {
    if (matmul.tokens > kMaxGemvRows) {
      return panel_matmul<encoding()>(linear, matmul, planes, input, ctx);
    }
    const Range columns = worker_columns(matmul, ctx);
    gemv<encoding()>(matmul, planes, input, columns);
    apply_bias_and_epilogue(linear, {0, matmul.tokens}, columns);
  });
}

}  // namespace shardfit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
