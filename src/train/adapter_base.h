// Records in an adapter which weights it was trained on, so that it is merged into no others.
#pragma once

#include <span>
#include <vector>

#include "model/adapters.h"

namespace shardfit::train {

/// A digest of the first row of some adapted weights, as the model computes with them. It follows
/// their values, and not their files, so a copy in other shards or a wider type has the same.
std::string base_digest(const Description& model, const std::vector<LowRank>& pairs,
                        std::span<const File> shards);

/// Gives `model` the quantization that its adapter was trained with, where it lacks that. It
/// returns whether the weights are then those that `base` records.
bool restore_base(Description& model, const std::vector<LowRank>& pairs, const AdapterBase& base,
                  std::span<const File> shards);

}  // namespace shardfit::train
