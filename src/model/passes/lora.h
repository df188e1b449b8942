// The LoRA pass, which adds an adapter's weights and nodes to a graph.

#pragma once

#include <string>
#include <vector>

#include "checkpoint/formats/adapter_files.h"
#include "model/graph/graph.h"

namespace shardfit {

/// Returns the config of a new adapter. With empty `targets`, the adapter covers all linear layers
/// of the blocks except routers and experts.
AdapterConfig new_adapter(const Graph& model, int64_t rank, double alpha,
                          std::vector<std::string> targets, const std::string& base_model);

/// The update of one weight: `scale * lora_b * lora_a`.
struct LoraPair {
  ParameterId weight = 0;
  ParameterId lora_a = 0;
  ParameterId lora_b = 0;
  float scale = 1;
};

/// Adds an adapter's weights and nodes to an unfused graph. Throws InputError if the adapter is for
/// another model. A new adapter has no file yet, so its `Parameter::sources` hold no data.
std::vector<LoraPair> add_adapter(Graph& model, const AdapterFiles& adapter,
                                  const Reporter& reporter);

/// Returns the adapter's tensors for modules that are not run, such as a vision encoder.
std::map<std::string, TensorInfo> unused_adapter_tensors(const Graph& model,
                                                         const AdapterFiles& adapter);

}  // namespace shardfit
