#pragma once

#include "shardfit/model_files.h"

namespace shardfit {

/// Refuses bad flags, targets or a teacher, and reads no data and no weights.
void check_finetune(const ModelFiles& files, const FinetuneOptions& options,
                    const PlacementOptions& placement);

/// Runs the one-shot and training stages of `options.recipe` in turn, each on what the last wrote.
FinetuneReport run_recipe(const ModelFiles& files, const FinetuneOptions& options,
                          const PlacementOptions& placement, const FinetuneListener& listener);

}  // namespace shardfit
