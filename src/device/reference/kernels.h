// The kernels of the reference device. They use plain loops and accumulate in doubles.
#pragma once

#include <vector>

#include "device/host_call.h"

namespace shardfit::reference {

/// Runs one op on the calling thread.
void run(const Op& operation, const HostCall& call);

void run_gemm(const op::Gemm& gemm);
void run_rowwise(const rowwise::Any& any);

std::vector<float> decoded_row(const Weight& weight, int64_t row);

/// The intermediate values of one expert. Each array has one row per token routed to the expert.
struct ExpertTrace {
  std::vector<int64_t>
      routed_indices;  ///< Indices into the flat list of all tokens' routed experts.
  std::vector<float> in;
  std::vector<float> gates;
  std::vector<float> ups;
  std::vector<float> hidden;
  std::vector<float> out;
};

/// Runs one expert on its tokens. The result is empty if the expert has no slot.
ExpertTrace run_expert(const op::MoeFfn& moe, const HostCall& call, int64_t expert);

float gated(const GluParams& gating, double gate, double up);

void run_causal_conv1d(const op::CausalConv1d& conv, const HostCall& call);
void run_gated_delta_net(const op::GatedDeltaNet& delta, const HostCall& call);

}  // namespace shardfit::reference
