// Reference kernels for the causal convolution and the gated delta rule.

#include <algorithm>
#include <cmath>
#include <vector>

#include "device/reference/steps.h"

namespace shardfit::reference {
namespace {

std::vector<double> of_unit_length(const float* values, int64_t count) {
  std::vector<double> scaled(values, values + count);
  double squares = DeltaNetShape::kEpsilon;
  for (const double value : scaled) squares += value * value;
  for (double& value : scaled) value /= std::sqrt(squares);
  return scaled;
}

void recur_in_head(const op::Delta& delta, const TokenRecord& token, int64_t row, int64_t head) {
  const DeltaNetShape& heads = delta.heads;
  float* state = host_state(delta, token.sequence, head);
  if (token.position == 0) std::fill_n(state, heads.head_floats(), 0.0F);
  const int64_t first = heads.key_head_of(head) * heads.key_dim;
  const auto query = of_unit_length(host_row(delta.queries, row) + first, heads.key_dim);
  const auto key = of_unit_length(host_row(delta.keys, row) + first, heads.key_dim);
  const double step = host_row(delta.steps, row)[head] + host_value(delta.step_biases, head);
  const double fade = std::pow(1 + std::exp(step), -std::exp(host_value(delta.log_rates, head)));
  const double strength = 1 / (1 + std::exp(-double{host_row(delta.strengths, row)[head]}));

  for (int64_t column = 0; column < heads.value_dim; ++column) {
    const int64_t at = head * heads.value_dim + column;
    const auto cell = [&](int64_t i) -> float& { return state[i * heads.value_dim + column]; };
    double miss = host_row(delta.values, row)[at];
    for (int64_t i = 0; i < heads.key_dim; ++i) miss -= key[i] * fade * cell(i);
    double out = 0;
    for (int64_t i = 0; i < heads.key_dim; ++i) {
      cell(i) = static_cast<float>(fade * cell(i) + key[i] * miss * strength);
      out += query[i] * cell(i);
    }
    host_row(delta.out, row)[at] = static_cast<float>(out / std::sqrt(heads.key_dim));
  }
}

}  // namespace

void convolve(const op::Convolve& convolution, const HostCall& call) {
  for (int64_t column = 0; column < convolution.out.width; ++column) {
    const std::vector<float> taps = decoded_row(convolution.weight, column);
    for (int64_t row = 0; row < call.launch.tokens; ++row) {
      const TokenRecord& token = call.token(row);
      const float newest = host_row(convolution.in, row)[column];
      double sum = double{taps.back()} * newest;
      for (int64_t age = 1; age < std::ssize(taps) && age <= token.position; ++age) {
        sum += double{taps.rbegin()[age]} * host_history(convolution, token, age)[column];
      }
      host_history(convolution, token, 0)[column] = newest;
      host_row(convolution.out, row)[column] = gated({}, sum, 1);
    }
  }
}

void recur(const op::Delta& delta, const HostCall& call) {
  for (int64_t row = 0; row < call.launch.tokens; ++row) {
    for (int64_t head = 0; head < delta.heads.value_heads; ++head) {
      recur_in_head(delta, call.token(row), row, head);
    }
  }
}

}  // namespace shardfit::reference
