#pragma once

#include "base/json.h"
#include "compress/selection.h"

namespace shardfit {

/// transformers has no quantized Conv1D, expects the wrong shape of packed zero points, wants a
/// `weight` in the layers of some families, and computes with the MX and NV formats only in bf16.
/// It can still expand such a weight while it loads, if the config asks for that.
bool loads_only_expanded(const AnyModel& model, const Conversion& conversion);
/// Whether the config does. That needs one scheme in all layers.
bool asks_to_expand(const AnyModel& model, const Selection& selection);

/// The model's `config.json`, with a `quantization_config` and, if its head is quantized, untied.
Json output_config(const AnyModel& model, const Selection& selection);

}  // namespace shardfit
