#pragma once

#include <vector>

#include "device/host_call.h"

namespace shardfit::reference {

/// Runs one operation in the most obvious way, summing in doubles.
void run(const Op& operation, const HostCall& call);

void multiply(const op::Multiply& product);
void follow(const rule::Any& any);

std::vector<float> decoded_row(const Weight& weight, int64_t row);

/// What one expert makes of the tokens that chose it. Each array has a row for each of them.
struct ExpertPass {
  std::vector<int64_t> choices;  ///< Counted through all tokens.
  std::vector<float> in;
  std::vector<float> gates;
  std::vector<float> ups;
  std::vector<float> hidden;
  std::vector<float> out;
};

/// Empty if the expert has no slot.
ExpertPass pass_through(const op::Experts& experts, const HostCall& call, int64_t expert);

float gated(const Gating& gating, double gate, double up);

void convolve(const op::Convolve& convolution, const HostCall& call);
void recur(const op::Delta& delta, const HostCall& call);

}  // namespace shardfit::reference
