#pragma once

#include <string_view>

// Families that transformers 5.27 treats in ways that bear on quantized checkpoints. Each function
// takes a `model_type`.

namespace shardfit {

/// Its code reads the `weight` of linear layers, which packed layers lack.
bool reads_layer_weights(std::string_view type);
/// Its linear layers get other names while they load, so a config's names would miss them.
bool renames_layers(std::string_view type);
/// Its fused linear layers are split while they load, which suits only scales by row.
bool splits_layers(std::string_view type);
/// Its routers or norms are lost from a quantized checkpoint, though they are not quantized.
bool misreads_plain_tensors(std::string_view type);

}  // namespace shardfit
