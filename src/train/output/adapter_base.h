// Identifies the base weights that a LoRA adapter was trained on, so that the adapter is not merged
// into different weights.
#pragma once

#include <span>
#include <vector>

#include "model/passes/lora.h"

namespace shardfit::train {

/// Returns a digest of the first row of up to 32 base weights that have a LoRA adapter. The rows
/// are hashed after any load-time quantization. The digest depends only on the values, so
/// resharding or upcasting the model does not change it.
std::string base_digest(const Graph& model, const std::vector<LoraPair>& lora_pairs,
                        std::span<const File> shards);

/// Applies the load-time quantization that the adapter was trained with, unless `model` is already
/// quantized that way. Returns whether the weights then match the digest in `base`. If they do not
/// match, `model` is left unchanged.
bool restore_base(Graph& model, const std::vector<LoraPair>& lora_pairs,
                  const AdapterBaseModel& base, std::span<const File> shards);

}  // namespace shardfit::train
