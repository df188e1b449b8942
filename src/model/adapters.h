// The LoRA pass, which adds an adapter's weights and nodes to a graph.

#pragma once

#include <string>
#include <vector>

#include "checkpoint/formats/adapter_files.h"
#include "model/description.h"

namespace shardfit {

/// Returns the config of a new adapter. With empty `targets`, the adapter covers all linear layers
/// of the blocks except routers and experts.
AdapterConfig new_adapter(const Description& model, int64_t rank, double alpha,
                          std::vector<std::string> targets, const std::string& base_model);

/// The update of one weight: `scale * lora_b * lora_a`.
struct LowRank {
  ParameterId weight = 0;
  ParameterId down = 0;
  ParameterId up = 0;
  float scale = 1;
};

/// Adds an adapter's weights and nodes to an unfused graph. An adapter for another model is an
/// InputError. The weights of a new adapter have sources with no stored bytes.
std::vector<LowRank> add_adapter(Description& model, const AdapterFiles& adapter,
                                 const Reporter& reporter);

/// Returns the adapter's tensors for modules that are not run, such as a vision encoder.
std::map<std::string, TensorInfo> idle_adapter_tensors(const Description& model,
                                                       const AdapterFiles& adapter);

}  // namespace shardfit
