// Validates `finetune`'s options, and runs recipes that mix one-shot compression and training.
#pragma once

#include "shardfit/model_files.h"

namespace shardfit {

/// Throws if the flags, the LoRA targets or the teacher are invalid. Reads no data and no weights.
void check_finetune(const ModelFiles& files, const FinetuneOptions& options,
                    const PlacementOptions& placement);

/// Runs the one-shot and training stages of `options.recipe` in order. Each stage starts from the
/// output of the previous stage.
FinetuneReport run_recipe(const ModelFiles& files, const FinetuneOptions& options,
                          const PlacementOptions& placement, const FinetuneListener& listener);

}  // namespace shardfit
