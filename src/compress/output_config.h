#pragma once

#include "base/json.h"
#include "compress/selection.h"

namespace shardfit {

/// The model's `config.json`, with a `quantization_config` and, if its head is quantized, untied.
Json output_config(const AnyModel& model, const Selection& selection);

}  // namespace shardfit
