#pragma once

#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "model/sketch_config.h"

namespace shardfit {

/// A tensor under the name that it has once transformers has loaded it.
struct NamedTensor {
  std::string name;
  const TensorInfo* stored = nullptr;
};

/// All tensors, in the order of their stored names. A name is changed only as far down as the keys
/// of a device map reach.
std::vector<NamedTensor> loaded_names(const AnyConfig& config, const Checkpoint& checkpoint);

/// The head of a checkpoint that stores nothing of it, as it is tied to `embedding`.
std::string tied_head_name(const AnyConfig& config, std::string_view embedding);

/// The block that a name lies in, "model.layers.3", or empty. A list of single layers holds none.
std::string_view block_of(std::string_view name);

/// Whether a segment is a place in a list.
bool is_index(std::string_view segment);

}  // namespace shardfit
