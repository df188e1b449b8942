#pragma once

#include "base/json.h"
#include "compress/selection.h"

namespace shardfit {

/// transformers has no quantized Conv1D, and expects the wrong shape of packed zero points. It can
/// still expand such a weight while it loads, if the config asks for that and `has_one_scheme`.
bool loads_only_expanded(const Conversion& conversion);
bool has_one_scheme(const Selection& selection);

/// The model's `config.json`, with a `quantization_config` and, if its head is quantized, untied.
Json output_config(const AnyModel& model, const Selection& selection);

}  // namespace shardfit
