// The error tolerances of op tests in which the device quantizes activations.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "device/host_fake_quant.h"
#include "device/reference/kernels.h"
#include "device/selftest/op_test.h"

namespace shardfit {
namespace {

using Floats = std::vector<float>;

// Returns a tolerance for each output of `tokens` rows. Quantization moves each input by at most
// 1/254 of its token's largest magnitude. These errors are independent and uniform, so the standard
// deviation of an output is at most that bound times the weight row's norm, over sqrt(3). The
// tolerance is about 7 standard deviations.
Floats matmul_tolerances(const Weight& weight, bool quantize_activations, const float* in,
                         int64_t tokens) {
  const Matrix& matrix = weight.matrix;
  Floats tolerances(tokens * matrix.rows);
  if (!quantize_activations || matrix.encoding < Encoding::bf16) return tolerances;
  Floats norms(matrix.rows);
  for (int64_t row = 0; row < matrix.rows; ++row) {
    const Floats weights = reference::decoded_row(weight, row);
    norms[row] =
        std::sqrt(std::inner_product(weights.begin(), weights.end(), weights.begin(), 0.0F));
  }
  for (int64_t token = 0; token < tokens; ++token, in += matrix.columns) {
    const auto [low, high] = std::minmax_element(in, in + matrix.columns);
    for (int64_t row = 0; row < matrix.rows; ++row) {
      tolerances[token * matrix.rows + row] = 4 * std::max(-*low, *high) / 254 * norms[row];
    }
  }
  return tolerances;
}

Floats hidden_tolerances(const op::MoeFfn& moe, int64_t slot, const reference::ExpertTrace& pass) {
  const auto of = [&](const op::MoeFfn::Projection& projection) {
    return matmul_tolerances(projection.weight.at(slot), moe.quantize_activations, pass.in.data(),
                             std::ssize(pass.routed_indices));
  };
  const Floats gates = of(moe.gate);
  const Floats ups = moe.up ? of(*moe.up) : Floats();
  Floats tolerances(pass.hidden.size());
  for (size_t i = 0; i < tolerances.size(); ++i) {
    const float gate = moe.up ? gates[i] : gates[2 * i];
    const float up = moe.up ? ups[i] : gates[2 * i + 1];
    const auto moved = [&](float by_gate, float by_up) {
      return std::abs(pass.hidden[i] -
                      reference::gated(moe.gating, pass.gates[i] + by_gate, pass.ups[i] + by_up));
    };
    tolerances[i] =
        std::max({moved(gate, up), moved(gate, -up), moved(-gate, up), moved(-gate, -up)});
  }
  return tolerances;
}

// A value near the midpoint between two codes may get either code, because even the order of
// summation can move it across.
void tolerate_rounding_ties(const op::FakeQuant& fake_quant, const Floats& values,
                            Floats& tolerances) {
  constexpr float kSumError = 4e-6F;
  for (int64_t at = 0; at < std::ssize(values);) {
    const Range scope = quant_scope_of(fake_quant, {}, at);
    const auto [low, high] =
        std::minmax_element(values.begin() + scope.begin, values.begin() + scope.end);
    const FakeQuantGrid grid = quant_grid_of(fake_quant, *low, *high);
    for (; at < scope.end; ++at) {
      const float uncertainty = tolerances[at] + kSumError * (1 + std::abs(values[at]));
      tolerances[at] +=
          2 * (grid.nearest(values[at] + uncertainty) - grid.nearest(values[at] - uncertainty));
    }
  }
}

// Returns the tolerance of a weighted sum of values with independent errors.
float combined_tolerance(const Floats& weights, const float* tolerances) {
  float squares = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    squares += weights[i] * tolerances[i] * weights[i] * tolerances[i];
  }
  return std::sqrt(squares);
}

void write_tolerances(const op::Linear& linear, const HostCall& call, float* tolerances) {
  if (!linear.quantize_activations) return;
  const int64_t columns = linear.weight.matrix.rows;
  const Floats plain = matmul_tolerances(linear.weight, linear.quantize_activations,
                                         host_row(linear.in, call.launch.first_input_row(linear)),
                                         call.rows(linear.out));
  const bool gated = linear.epilogue != Epilogue::none && linear.epilogue != Epilogue::add;
  for (int64_t i = 0; i < std::ssize(plain); ++i) {
    const int64_t at = i / columns * linear.out.width + linear.first_column + i % columns;
    tolerances[at] = plain[i] * (gated ? std::abs(host_row(linear.other, 0)[at]) : 1);
  }
}

void write_tolerances(const op::MoeFfn& moe, const HostCall& call, float* tolerances) {
  if (!moe.quantize_activations && !moe.down.input_quant) return;
  const int64_t width = moe.in.width;
  const int64_t inner = moe.down.weight.matrix.columns;
  for (int64_t expert = 0; expert < moe.num_experts; ++expert) {
    const reference::ExpertTrace pass = reference::run_expert(moe, call, expert);
    if (pass.routed_indices.empty()) continue;
    const int64_t slot = slot_of(moe, expert);
    const int64_t tokens = std::ssize(pass.routed_indices);
    Floats hidden = hidden_tolerances(moe, slot, pass);
    if (const auto fake_quant = moe.down.fake_quant(slot, {.width = inner}, {})) {
      tolerate_rounding_ties(*fake_quant, pass.hidden, hidden);
    }
    const Weight down = moe.down.weight.at(slot);
    const Floats down_tolerances =
        matmul_tolerances(down, moe.quantize_activations, pass.hidden.data(), tokens);
    for (int64_t column = 0; column < width; ++column) {
      const Floats weights = reference::decoded_row(down, column);
      for (int64_t row = 0; row < tokens; ++row) {
        tolerances[pass.routed_indices[row] * width + column] =
            down_tolerances[row * width + column] +
            combined_tolerance(weights, &hidden[row * inner]);
      }
    }
  }
}

// Rounding to bf16 moves a softmax weight by at most 2^-9, and the values are at most 2.
void write_tolerances(const op::Attention& attention, const HostCall& /*call*/, float* tolerances) {
  if (!attention.quantize_activations || attention.layout.encoding != KvEncoding::bf16) return;
  std::fill_n(tolerances, attention.out.region.word_count(), 0x1p-8F);
}

// The factors are at most 1, so rounding to bf16 moves each by at most 2^-9.
void write_tolerances(const op::Gemm& gemm, const HostCall& /*call*/, float* tolerances) {
  if (!gemm.quantize_activations) return;
  std::fill_n(tolerances, gemm.out.region.word_count(),
              0x1p-8F * std::sqrt(static_cast<float>(gemm.k)));
}

}  // namespace

std::vector<float> OpTest::quantization_tolerances() const {
  std::vector<float> tolerances(image_.size() / sizeof(float));
  const auto add_tolerances = [&](const auto* operation) {
    if (operation == nullptr) return;
    write_tolerances(*operation, {regions_, launch_},
                     &tolerances[operation->out.region.offset / sizeof(float)]);
  };
  for (const Op& operation : ops_) {
    add_tolerances(std::get_if<op::Linear>(&operation));
    add_tolerances(std::get_if<op::MoeFfn>(&operation));
    add_tolerances(std::get_if<op::Attention>(&operation));
    add_tolerances(std::get_if<op::Gemm>(&operation));
  }
  return tolerances;
}

}  // namespace shardfit
