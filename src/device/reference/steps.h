// The kernels of the reference device. They use plain loops and accumulate in doubles.
#pragma once

#include <vector>

#include "device/host_call.h"

namespace shardfit::reference {

/// Runs one op on the calling thread.
void run(const Op& operation, const HostCall& call);

void multiply(const op::Multiply& product);
void follow(const rule::Any& any);

std::vector<float> decoded_row(const Weight& weight, int64_t row);

/// The intermediate values of one expert. Each array has one row per token routed to the expert.
struct ExpertPass {
  std::vector<int64_t> choices;  ///< Indices into the flat list of all tokens' routed experts.
  std::vector<float> in;
  std::vector<float> gates;
  std::vector<float> ups;
  std::vector<float> hidden;
  std::vector<float> out;
};

/// Runs one expert on its tokens. The result is empty if the expert has no slot.
ExpertPass pass_through(const op::Experts& experts, const HostCall& call, int64_t expert);

float gated(const GluParams& gating, double gate, double up);

void convolve(const op::Convolve& convolution, const HostCall& call);
void recur(const op::Delta& delta, const HostCall& call);

}  // namespace shardfit::reference
