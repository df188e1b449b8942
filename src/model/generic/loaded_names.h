// Maps the stored tensor names of any checkpoint to the names that transformers uses after loading.

#pragma once

#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "model/generic/hf_config.h"

namespace shardfit {

/// A stored tensor, and its name after transformers has loaded it.
struct NamedTensor {
  std::string name;
  const TensorInfo* stored = nullptr;
};

/// Returns all tensors, sorted by stored name. Only the start of each name is translated, since a
/// device map does not name deeper modules.
std::vector<NamedTensor> loaded_names(const HfConfig& config, const Checkpoint& checkpoint);

/// Returns the name of an LM head that is tied to `embedding` and so has no tensors of its own.
std::string tied_lm_head_name(const HfConfig& config, std::string_view embedding);

/// Returns the block that contains a tensor, such as "model.layers.3", or an empty string. A block
/// must have submodules, so "heads.0" in "heads.0.weight" is not one.
std::string_view block_of(std::string_view name);

/// Whether a dot-separated part of a name is a number, like the 3 in "model.layers.3".
bool is_index(std::string_view segment);

}  // namespace shardfit
