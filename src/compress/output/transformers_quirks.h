// Lists the model families whose quantized checkpoints transformers 5.27 handles specially.
#pragma once

#include <string_view>

namespace shardfit {

/// Whether the family's code reads the `weight` of linear layers, which packed layers lack.
bool reads_layer_weights(std::string_view model_type);
/// Whether linear layers are renamed while loading, so that names in the config would not match.
bool renames_layers(std::string_view model_type);
/// Whether fused linear layers are split while loading, which works only with per-channel scales.
bool splits_layers(std::string_view model_type);
/// Whether unquantized routers or norms are lost when a quantized checkpoint is loaded.
bool misreads_unquantized_tensors(std::string_view model_type);

}  // namespace shardfit
