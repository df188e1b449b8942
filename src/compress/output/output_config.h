// Builds the config.json of a compressed model, including its `quantization_config`.
#pragma once

#include "base/json.h"
#include "compress/selection.h"

namespace shardfit {

/// Returns the compressed-tensors settings of a quantized layer. Layers with equal settings share a
/// config group.
Json group_settings(const TensorConversion& conversion);

/// Whether transformers can load the weight only by dequantizing it, which the config must request.
/// transformers has no quantized Conv1D, expects the wrong shape for packed zero points, and reads
/// `weight` directly in the layers of some families.
bool needs_dequantize_on_load(const ModelSource& model, const TensorConversion& conversion);
/// Whether the config must list layers by names that transformers changes while loading.
/// Dequantizing on load avoids the mismatch, because it looks only at the tensors.
bool targets_renamed_layers(const ModelSource& model, const WeightSelection& selection);
/// Whether the config sets `dequantize`. That requires the same scheme in all layers.
bool dequantizes_on_load(const ModelSource& model, const WeightSelection& selection);

/// Returns the model's `config.json` with a `quantization_config` added. A quantized LM head is
/// untied from the embedding, and `dtype` is set so that transformers can run the model.
Json output_config(const ModelSource& model, const WeightSelection& selection);

}  // namespace shardfit
