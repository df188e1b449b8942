// The kernels of the reference device. They use plain loops and accumulate in doubles.
#pragma once

#include <vector>

#include "device/host_call.h"

namespace shardfit::reference {

/// Runs one op on the calling thread.
void run(const Op& operation, const HostCall& call);

// These cases of `run` have files of their own.
void run_op(const op::CausalConv1d& conv, const HostCall& call);
void run_op(const op::GatedDeltaNet& delta, const HostCall& call);
void run_op(const op::Gemm& gemm, const HostCall& call);
void run_op(const rowwise::Any& any, const HostCall& call);

std::vector<float> decoded_row(const Weight& weight, int64_t row);

/// The intermediate values of one expert. Each array has one row per token routed to the expert.
struct ExpertTrace {
  /// Indices into the flat list of all tokens' routed experts.
  std::vector<int64_t> routed_indices;
  std::vector<float> in;
  std::vector<float> gates;
  std::vector<float> ups;
  std::vector<float> hidden;
  std::vector<float> out;
};

/// Runs one expert on its tokens. The result is empty if the expert has no slot.
ExpertTrace run_expert(const op::MoeFfn& moe, const HostCall& call, int64_t expert);

float gated(const GluParams& gating, double gate, double up);

}  // namespace shardfit::reference
