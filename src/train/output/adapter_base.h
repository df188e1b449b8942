// Identifies the base weights that a LoRA adapter was trained on, so that it is not merged into
// different weights.
#pragma once

#include <span>
#include <vector>

#include "model/passes/lora.h"

namespace shardfit::train {

/// Returns a digest of the first row of up to 32 adapted weights, as the model computes with them.
/// The digest depends only on the values, so resharding or upcasting the model does not change it.
std::string base_digest(const Graph& model, const std::vector<LoraPair>& lora_pairs,
                        std::span<const File> shards);

/// Applies the load-time quantization that the adapter was trained with, unless `model` already has
/// it. Returns whether the weights then match the digest in `base`. If not, `model` is unchanged.
bool restore_base(Graph& model, const std::vector<LoraPair>& lora_pairs,
                  const AdapterBaseModel& base, std::span<const File> shards);

}  // namespace shardfit::train
