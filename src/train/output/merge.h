// Merges a LoRA adapter into a model's weights.
#pragma once

#include "checkpoint/model_source.h"
#include "model/passes/lora.h"
#include "shardfit/finetune.h"

namespace shardfit::train {

struct AdaptedModel {
  Graph model;
  std::vector<LoraPair> lora_pairs;  ///< The result of `add_adapter`.
  std::vector<File> shards;          ///< The adapter's file is the last.
};

/// Writes an unquantized model with the adapter merged in, one row block at a time.
void merge(const ModelSource& files, const AdaptedModel& adapted, const AdapterFiles& adapter,
           const MergeOptions& options, const fs::path& folder, const Reporter& reporter);

/// Throws if quantization has undone what the adapter learned. `quantized` is the merged model
/// after quantizing it to `scheme`.
void check_survives_rounding(const AdaptedModel& adapted, const AdaptedModel& quantized,
                             const std::string& scheme);

}  // namespace shardfit::train
