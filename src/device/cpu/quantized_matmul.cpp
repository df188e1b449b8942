// Matmuls that quantize their input to int8, int16 or bf16. Highway compiles this file once for
// each instruction set.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "device/cpu/kernels.h"
#include "device/cpu/targets.h"
#include "quant/cpu_workspace.h"
#include "quant/half.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/quantized_matmul.cpp"
#include <hwy/foreach_target.h>  // NOLINT(bugprone-suspicious-include)

#include <hwy/highway.h>

#if HWY_TARGET & SHARDFIT_TARGETS

HWY_BEFORE_NAMESPACE();
namespace shardfit::cpu::HWY_NAMESPACE {
namespace {

// Each part builds on those above it.
#include "device/cpu/simd-inl.h"

#include "device/cpu/matmul-inl.h"
#include "device/cpu/products-inl.h"
#include "device/cpu/scales-inl.h"

#include "device/cpu/panel-inl.h"
#include "device/cpu/quantized_codes-inl.h"

#include "device/cpu/quantized_input-inl.h"

#include "device/cpu/quantized_gemv-inl.h"
#include "device/cpu/quantized_tile-inl.h"

Product product_for(Encoding encoding, Extension extension) {
  if (encoding <= Encoding::e4m3) return Product::bf16;
  if (extension == Extension::i8mm) return Product::int8_matrix;
  if (extension != Extension::none) return Product::int8_dot;
  // Without a dot-product instruction, the 16-bit sums of wider codes would saturate.
  return bits_of(encoding) <= 4 ? Product::int8_pairs : Product::int16;
}

template <Encoding E>
std::pair<DotRows, TileKernel> integer_kernels(Product product, int64_t segment) {
  using enum Product;
  if constexpr (kIsArm) {
    if (product == int8_matrix) {
      return {dot_rows_for<E, int8_dot>(segment), TileKernel::make<E, int8_matrix>()};
    }
  }
  if constexpr (kMayHaveDot) {
    if (product == int8_dot) {
      return {dot_rows_for<E, int8_dot>(segment), TileKernel::make<E, int8_dot>()};
    }
  }
  if constexpr (bits_of(E) > 4) {
    return {dot_rows_for<E, int16>(segment), TileKernel::make<E, int16>()};
  } else {
    // Each line adds two products to a 16-bit sum. The operands of e2m1 codes reach 24.
    static_assert(8 * 2 * 15 * 128 <= INT16_MAX && 4 * 2 * 24 * 128 <= INT16_MAX);
    return {dot_rows_for<E, int8_pairs>(segment), E == Encoding::e2m1 || segment < 32
                                                      ? TileKernel::make<E, int8_pairs, 4>()
                                                      : TileKernel::make<E, int8_pairs, 8>()};
  }
}

/// Returns the GEMV, which is null for bf16 products, and the kernel for several tokens.
template <bool MayHaveBf16 = kMayHaveBf16>
std::pair<DotRows, TileKernel> kernels_for(Encoding encoding, Product product, int64_t segment) {
  using enum Encoding;
  if constexpr (MayHaveBf16) {
    if (encoding == bf16) return {nullptr, TileKernel::make<bf16, Product::bf16>()};
    if (encoding == e4m3) return {nullptr, TileKernel::make<e4m3, Product::bf16>()};
  }
  std::pair<DotRows, TileKernel> found;
  with_encoding<e2m1, int8, uint8, uint6, uint5, uint4, uint3, uint2>(
      encoding, [&](auto known) HWY_ATTR { found = integer_kernels<known()>(product, segment); });
  return found;
}

}  // namespace

void quantize_input(const op::Linear& linear, const WorkerContext& ctx, Range rows) {
  const Planes planes(linear.weight);
  const Product product = product_for(planes.matrix.encoding, ctx.extension);
  const QuantizedInput input(planes.matrix, ctx.staged, ctx.call.rows(linear.out), product);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    quantize_row(host_row(linear.in, ctx.call.launch.first_input_row(linear) + row), planes,
                 product, input, row);
  }
}

void quantized_matmul(const op::Linear& linear, const WorkerContext& ctx) {
  const MatmulArgs matmul(linear, ctx);
  const Planes planes(linear.weight);
  const Product product = product_for(planes.matrix.encoding, ctx.extension);
  const QuantizedInput input(planes.matrix, ctx.staged, matmul.tokens, product);
  const auto [dot, tile_kernel] = kernels_for(planes.matrix.encoding, product, input.segment);
  if (matmul.tokens > 1 || dot == nullptr) {
    return tile_matmul(tile_kernel, linear, matmul, planes, input, ctx);
  }
  const Range columns = worker_columns(matmul, ctx);
  gemv(dot, matmul, planes, input, columns);
  apply_bias_and_epilogue(linear, {0, 1}, columns);
}

}  // namespace shardfit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
