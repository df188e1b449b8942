// The entry points of the linear op. They choose between the kernels with a quantized input, the
// float GEMV for a few tokens, and the float kernel for many tokens.

#include "device/cpu/linear_gemv-inl.h"
#include "device/cpu/linear_panel-inl.h"

void stage(const op::Linear& linear, const WorkerContext& ctx, Range rows) {
  if (quantizes_input(linear, ctx.extension)) return quantize_input(linear, ctx, rows);
  const Planes planes(linear.weight);
  const int64_t k_size = linear.weight.matrix.columns;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const float* in = host_row(linear.in, ctx.call.launch.first_input_row(linear) + row);
    float* staged = reinterpret_cast<float*>(ctx.staged) + row * k_size;
    for (int64_t k = 0; k < k_size; ++k) staged[k] = in[planes.permutation[k]];
  }
}

void linear(const op::Linear& linear, const WorkerContext& ctx) {
  if (quantizes_input(linear, ctx.extension)) return quantized_matmul(linear, ctx);
  const MatmulArgs matmul(linear, ctx);
  matmul.tokens <= kMaxGemvRows ? gemv(linear, matmul, ctx) : panel_matmul(linear, matmul, ctx);
}
