// Adds a LoRA adapter to a model's weights.
#pragma once

#include "checkpoint/any_model.h"
#include "model/adapters.h"
#include "shardfit/finetune.h"

namespace shardfit::train {

/// A model with its adapter.
struct Adapted {
  const Description& model;
  const std::vector<LowRank>& pairs;  ///< What `add_adapter` gave.
  std::span<const File> shards;       ///< The adapter's file is the last.
};

/// Writes a dense model with the adapter added to its weights, a piece at a time.
void merge(const AnyModel& files, const Adapted& adapted, const AdapterFiles& adapter,
           const MergeOptions& options, const fs::path& folder, const Reporter& reporter);

/// Refuses `quantized`, which is the merged model rounded to `scheme`, if the rounding has undone
/// what the adapter learned.
void check_survives_rounding(const Adapted& adapted, const Adapted& quantized,
                             const std::string& scheme);

}  // namespace shardfit::train
