// The entry points of the linear op. They choose between the integer, GEMV and panel kernels.

#include "device/cpu/linear_direct-inl.h"
#include "device/cpu/linear_panel-inl.h"

void stage(const op::Linear& linear, const Team& team, Range rows) {
  if (quantizes_input(linear.weight.matrix, linear.may_round))
    return round_input(linear, team, rows);
  const Planes planes(linear.weight);
  const int64_t depth = linear.weight.matrix.columns;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const float* in = host_row(linear.in, team.call.launch.first_input_row(linear) + row);
    float* staged = reinterpret_cast<float*>(team.staged) + row * depth;
    for (int64_t k = 0; k < depth; ++k) staged[k] = in[planes.order[k]];
  }
}

void linear(const op::Linear& linear, const Team& team) {
  if (quantizes_input(linear.weight.matrix, linear.may_round))
    return multiply_rounded(linear, team);
  const Product product(linear, team);
  product.tokens <= kMaxGemvRows ? multiply_directly(linear, product, team)
                                 : multiply_by_panels(linear, product, team);
}
