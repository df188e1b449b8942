// Maps the stored tensor names of any checkpoint to the names that transformers uses after loading.

#pragma once

#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "model/generic/hf_config.h"

namespace shardfit {

/// A tensor under the name that it has once transformers has loaded it.
struct NamedTensor {
  std::string name;
  const TensorInfo* stored = nullptr;
};

/// Returns all tensors, sorted by stored name. Only the leading segments that a device map can name
/// are translated.
std::vector<NamedTensor> loaded_names(const HfConfig& config, const Checkpoint& checkpoint);

/// Returns the name of an LM head that is tied to `embedding` and so has no tensors of its own.
std::string tied_lm_head_name(const HfConfig& config, std::string_view embedding);

/// Returns the block that contains a tensor, such as "model.layers.3", or an empty string. A list
/// entry that holds the tensor directly, as in "heads.0.weight", is not a block.
std::string_view block_of(std::string_view name);

/// Whether a segment of a name is a list index.
bool is_index(std::string_view segment);

}  // namespace shardfit
