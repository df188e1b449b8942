#pragma once

#include "base/json.h"
#include "compress/selection.h"

namespace shardfit {

/// How compressed-tensors' config describes a quantized layer. Equal ones share a config group.
Json group_settings(const Conversion& conversion);

/// transformers has no quantized Conv1D, expects the wrong shape of packed zero points, and wants a
/// `weight` in the layers of some families. It can still expand such a weight while it loads, if
/// the config asks for that.
bool loads_only_expanded(const AnyModel& model, const Conversion& conversion);
/// Whether the config must name layers that transformers knows by other names. Expanding is the
/// cure for that too, as it goes by the tensors alone.
bool names_renamed_layers(const AnyModel& model, const Selection& selection);
/// Whether the config asks to expand. That needs one scheme in all layers.
bool asks_to_expand(const AnyModel& model, const Selection& selection);

/// The model's `config.json`, with a `quantization_config`. A quantized head is untied, and the
/// `dtype` is one in which transformers can run the model.
Json output_config(const AnyModel& model, const Selection& selection);

}  // namespace shardfit
