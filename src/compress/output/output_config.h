// Builds the config.json of a compressed model, including its `quantization_config`.
#pragma once

#include "base/json.h"
#include "compress/selection.h"

namespace shardfit {

/// Returns the compressed-tensors settings of a quantized layer. Layers with equal settings share a
/// config group.
Json group_settings(const TensorConversion& conversion);

/// Whether the config must tell transformers to dequantize this weight on load. There are three
/// causes:
/// - transformers has no quantized Conv1D.
/// - transformers expects the wrong shape for packed zero points.
/// - Some model families read a layer's `weight` attribute, which packed layers lack.
bool needs_dequantize_on_load(const ModelSource& model, const TensorConversion& conversion);
/// Whether the config has to name layers that transformers renames while loading. The names would
/// then not match. Dequantizing on load avoids the mismatch, because it looks only at the tensors.
bool targets_renamed_layers(const ModelSource& model, const WeightSelection& selection);
/// Whether the config sets `dequantize`. That requires the same scheme in all layers.
bool dequantizes_on_load(const ModelSource& model, const WeightSelection& selection);

/// Returns the model's `config.json` with a `quantization_config` added. A quantized LM head is
/// untied from the embedding, and `dtype` is set so that transformers can run the model.
Json output_config(const ModelSource& model, const WeightSelection& selection);

}  // namespace shardfit
