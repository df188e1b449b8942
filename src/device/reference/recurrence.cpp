// Reference kernels for the causal convolution and the gated delta rule.

#include <algorithm>
#include <cmath>
#include <vector>

#include "device/reference/kernels.h"

namespace shardfit::reference {
namespace {

std::vector<double> l2_normalized(const float* values, int64_t count) {
  std::vector<double> scaled(values, values + count);
  double squares = DeltaNetShape::kEpsilon;
  for (const double value : scaled) squares += value * value;
  for (double& value : scaled) value /= std::sqrt(squares);
  return scaled;
}

void update_head(const op::GatedDeltaNet& delta, const TokenRecord& token, int64_t row,
                 int64_t head) {
  const DeltaNetShape& heads = delta.heads;
  float* state = host_state(delta, token.sequence, head);
  if (token.position == 0) std::fill_n(state, heads.head_floats(), 0.0F);
  const int64_t first = heads.key_head_of(head) * heads.key_dim;
  const auto query = l2_normalized(host_row(delta.queries, row) + first, heads.key_dim);
  const auto key = l2_normalized(host_row(delta.keys, row) + first, heads.key_dim);
  const double dt = host_row(delta.dt, row)[head] + host_value(delta.dt_bias, head);
  const double decay = std::pow(1 + std::exp(dt), -std::exp(host_value(delta.a_log, head)));
  const double beta = 1 / (1 + std::exp(-double{host_row(delta.beta, row)[head]}));

  for (int64_t column = 0; column < heads.value_dim; ++column) {
    const int64_t at = head * heads.value_dim + column;
    const auto cell = [&](int64_t i) -> float& { return state[i * heads.value_dim + column]; };
    double residual = host_row(delta.values, row)[at];
    for (int64_t i = 0; i < heads.key_dim; ++i) residual -= key[i] * decay * cell(i);
    double out = 0;
    for (int64_t i = 0; i < heads.key_dim; ++i) {
      cell(i) = static_cast<float>(decay * cell(i) + key[i] * residual * beta);
      out += query[i] * cell(i);
    }
    host_row(delta.out, row)[at] = static_cast<float>(out / std::sqrt(heads.key_dim));
  }
}

}  // namespace

void run_op(const op::CausalConv1d& conv, const HostCall& call) {
  for (int64_t column = 0; column < conv.out.width; ++column) {
    const std::vector<float> taps = decoded_row(conv.weight, column);
    for (int64_t row = 0; row < call.launch.tokens; ++row) {
      const TokenRecord& token = call.token(row);
      const float newest = host_row(conv.in, row)[column];
      double sum = double{taps.back()} * newest;
      for (int64_t age = 1; age < std::ssize(taps) && age <= token.position; ++age) {
        sum += double{taps.rbegin()[age]} * host_conv_state(conv, token, age)[column];
      }
      host_conv_state(conv, token, 0)[column] = newest;
      host_row(conv.out, row)[column] = gated({}, sum, 1);
    }
  }
}

void run_op(const op::GatedDeltaNet& delta, const HostCall& call) {
  for (int64_t row = 0; row < call.launch.tokens; ++row) {
    for (int64_t head = 0; head < delta.heads.value_heads; ++head) {
      update_head(delta, call.token(row), row, head);
    }
  }
}

}  // namespace shardfit::reference
