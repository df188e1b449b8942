// Implements `inspect`, which reports each module's encoding, size and sparsity.
#pragma once

#include "checkpoint/model_source.h"
#include "shardfit/inspect.h"

namespace shardfit {

/// Reads every weight in order to count its zeros.
Inspection inspect_model(const ModelSource& model, int threads, const Reporter& reporter);

}  // namespace shardfit
