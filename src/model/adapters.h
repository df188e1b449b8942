#pragma once

#include <string>
#include <vector>

#include "checkpoint/adapter_files.h"
#include "model/description.h"

namespace shardfit {

/// The config of a new adapter. Without `targets` it is for all linear layers of the blocks, apart
/// from routers and experts.
AdapterConfig new_adapter(const Description& model, int64_t rank, double alpha,
                          std::vector<std::string> targets, const std::string& base_model);

/// What an adapter adds to one weight: `scale` times `up` times `down`.
struct LowRank {
  ParameterId weight = 0;
  ParameterId down = 0;
  ParameterId up = 0;
  float scale = 1;
};

/// Adds an adapter's weights and steps to a description that is not fused. One that was made for
/// another model is an InputError. The weights of a new one have no bytes behind their sources.
std::vector<LowRank> add_adapter(Description& model, const AdapterFiles& adapter,
                                 const Reporter& reporter);

/// The adapter's tensors for parts that are not run, such as a vision encoder.
std::map<std::string, TensorInfo> idle_adapter_tensors(const Description& model,
                                                       const AdapterFiles& adapter);

}  // namespace shardfit
