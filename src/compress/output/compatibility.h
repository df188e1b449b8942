// Checks whether transformers and vLLM will load a compressed model correctly.
#pragma once

#include <string>
#include <vector>

#include "compress/selection.h"

namespace shardfit {

/// Throws an InputError if transformers would reject the output, or load wrong weights from it.
void check_transformers_loads(const ModelSource& model, const WeightSelection& selection);

/// Returns warnings about differences between the output and what the options asked for. Also warns
/// about loaders that will reject the output.
std::vector<std::string> warnings_for(const ModelSource& model, bool quantize_head_requested,
                                      const WeightSelection& selection);

}  // namespace shardfit
