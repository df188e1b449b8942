#pragma once

#include "checkpoint/any_model.h"
#include "checkpoint/output_folder.h"
#include "model/adapters.h"
#include "shardfit/finetune.h"

namespace shardfit::train {

/// Writes a dense model with the adapter added to its weights, a piece at a time. `model` has that
/// adapter, and `pairs` are what `add_adapter` gave.
void merge(const AnyModel& files, const Description& model, const std::vector<LowRank>& pairs,
           const MergeOptions& options, const OutputFolder& folder, const Reporter& reporter);

}  // namespace shardfit::train
