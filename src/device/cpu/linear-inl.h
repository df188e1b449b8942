// The entry points of the linear op. They choose between the kernels with a quantized input, the
// float GEMV for a few tokens, and the float kernel for many tokens.

#include "device/cpu/linear_gemv-inl.h"
#include "device/cpu/linear_panel-inl.h"

/// With very few tokens, the float GEMV reads bf16 weights a third faster than the tile kernel.
bool runs_quantized(const op::Linear& linear, const WorkerContext& ctx) {
  return quantizes_input(linear, ctx.extension) &&
         (linear.weight.matrix.encoding != Encoding::bf16 ||
          ctx.call.rows(linear.out) > kTileInputs);
}

void stage(const op::Linear& linear, const WorkerContext& ctx, Range rows) {
  if (runs_quantized(linear, ctx)) return quantize_input(linear, ctx, rows);
  if (!linear.weight.matrix.scaling.act_order) return;
  const Planes planes(linear.weight);
  const int64_t k_size = linear.weight.matrix.columns;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const float* in = host_row(linear.in, ctx.call.launch.first_input_row(linear) + row);
    float* staged = reinterpret_cast<float*>(ctx.staged) + row * k_size;
    for (int64_t k = 0; k < k_size; ++k) staged[k] = in[planes.permutation[k]];
  }
}

void linear(const op::Linear& linear, const WorkerContext& ctx) {
  if (runs_quantized(linear, ctx)) return quantized_matmul(linear, ctx);
  const MatmulArgs matmul(linear, ctx);
  matmul.tokens <= kMaxGemvRows ? gemv(linear, matmul, ctx) : panel_matmul(linear, matmul, ctx);
}
