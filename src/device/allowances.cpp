#include "device/allowances.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "device/host_experts.h"
#include "device/host_rounding.h"
#include "device/reference/steps.h"

namespace shardfit {
namespace {

using Floats = std::vector<float>;

// Returns a tolerance for each output of `tokens` rows. Quantization moves each input by at most
// 1/254 of its token's largest magnitude. These errors are independent and uniform, so the standard
// deviation of an output is at most that bound times the weight row's norm, over sqrt(3). The
// tolerance is about 7 standard deviations.
Floats product_allowances(const Weight& weight, bool may_round, const float* in, int64_t tokens) {
  const Matrix& matrix = weight.matrix;
  Floats allowances(tokens * matrix.rows);
  if (!may_round || !is_quantized(matrix.encoding)) return allowances;
  Floats norms(matrix.rows);
  for (int64_t row = 0; row < matrix.rows; ++row) {
    const Floats weights = reference::decoded_row(weight, row);
    norms[row] =
        std::sqrt(std::inner_product(weights.begin(), weights.end(), weights.begin(), 0.0F));
  }
  for (int64_t token = 0; token < tokens; ++token, in += matrix.columns) {
    const auto [least, most] = std::minmax_element(in, in + matrix.columns);
    for (int64_t row = 0; row < matrix.rows; ++row) {
      allowances[token * matrix.rows + row] = 4 * std::max(-*least, *most) / 254 * norms[row];
    }
  }
  return allowances;
}

Floats hidden_allowances(const op::Experts& experts, int64_t slot,
                         const reference::ExpertPass& pass) {
  const auto of = [&](const op::Experts::Projection& projection) {
    return product_allowances(projection.weight.at(slot), experts.may_round, pass.in.data(),
                              std::ssize(pass.choices));
  };
  const Floats gates = of(experts.gate);
  const Floats ups = experts.up ? of(*experts.up) : Floats();
  Floats allowances(pass.hidden.size());
  for (size_t i = 0; i < allowances.size(); ++i) {
    const float gate = experts.up ? gates[i] : gates[2 * i];
    const float up = experts.up ? ups[i] : gates[2 * i + 1];
    const auto moved = [&](float by_gate, float by_up) {
      return std::abs(pass.hidden[i] - reference::gated(experts.gating, pass.gates[i] + by_gate,
                                                        pass.ups[i] + by_up));
    };
    allowances[i] =
        std::max({moved(gate, up), moved(gate, -up), moved(-gate, up), moved(-gate, -up)});
  }
  return allowances;
}

// A value near the midpoint between two codes may get either code, because even the order of
// summation can move it across.
void allow_either_code(const op::Round& round, const Floats& values, Floats& allowances) {
  constexpr float kSumError = 4e-6F;
  for (int64_t at = 0; at < std::ssize(values);) {
    const Range scope = scope_of(round, {}, at);
    const auto [least, most] =
        std::minmax_element(values.begin() + scope.begin, values.begin() + scope.end);
    const FakeQuantGrid grid = grid_of(round, *least, *most);
    for (; at < scope.end; ++at) {
      const float doubt = allowances[at] + kSumError * (1 + std::abs(values[at]));
      allowances[at] += 2 * (grid.nearest(values[at] + doubt) - grid.nearest(values[at] - doubt));
    }
  }
}

// Returns the tolerance of a weighted sum of values with independent errors.
float combined_allowance(const Floats& weights, const float* allowances) {
  float squares = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    squares += weights[i] * allowances[i] * weights[i] * allowances[i];
  }
  return std::sqrt(squares);
}

}  // namespace

void allow_for_rounding(const op::Linear& linear, const HostCall& call, float* allowances) {
  if (!linear.may_round) return;
  const int64_t columns = linear.weight.matrix.rows;
  const Floats plain = product_allowances(linear.weight, linear.may_round,
                                          host_row(linear.in, call.launch.first_input_row(linear)),
                                          call.rows(linear.out));
  const bool gated = linear.epilogue != Epilogue::none && linear.epilogue != Epilogue::add;
  for (int64_t i = 0; i < std::ssize(plain); ++i) {
    const int64_t at = i / columns * linear.out.width + linear.first_column + i % columns;
    allowances[at] = plain[i] * (gated ? std::abs(host_row(linear.other, 0)[at]) : 1);
  }
}

void allow_for_rounding(const op::Experts& experts, const HostCall& call, float* allowances) {
  if (!experts.may_round && !experts.down.rounding) return;
  const int64_t width = experts.in.width;
  const int64_t inner = experts.down.weight.matrix.columns;
  for (int64_t expert = 0; expert < experts.experts; ++expert) {
    const reference::ExpertPass pass = reference::pass_through(experts, call, expert);
    if (pass.choices.empty()) continue;
    const int64_t slot = slot_of(experts, expert);
    const int64_t tokens = std::ssize(pass.choices);
    Floats hidden = hidden_allowances(experts, slot, pass);
    if (const auto round = rounding_of(experts.down, slot, {.width = inner})) {
      allow_either_code(*round, pass.hidden, hidden);
    }
    const Weight down = experts.down.weight.at(slot);
    const Floats own = product_allowances(down, experts.may_round, pass.hidden.data(), tokens);
    for (int64_t column = 0; column < width; ++column) {
      const Floats weights = reference::decoded_row(down, column);
      for (int64_t row = 0; row < tokens; ++row) {
        allowances[pass.choices[row] * width + column] =
            own[row * width + column] + combined_allowance(weights, &hidden[row * inner]);
      }
    }
  }
}

}  // namespace shardfit
