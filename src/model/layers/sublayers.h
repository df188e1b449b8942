// Builds the sublayers of a transformer block: attention, MLA, the gated delta-net, and the MLP or
// MoE.

#pragma once

#include <map>

#include "model/graph/graph_builder.h"

namespace shardfit {

/// The keys, values and KV cache of a layer, for the later layers that share them.
struct KeysAndValues {
  ActivationId keys = 0;
  ActivationId values = 0;
  int state = 0;
};

/// Each token mixer appends the nodes of `module`, from the normalized hidden state `x` up to the
/// input of the output projection. `cached` holds the keys and values of earlier layers by index,
/// and this layer adds its own.
ActivationId softmax_attention(GraphBuilder& builder, const std::string& module, ActivationId x,
                               int index, std::map<int, KeysAndValues>& cached);
ActivationId mla_attention(GraphBuilder& builder, const std::string& module, ActivationId x,
                           const LayerConfig& layer);
ActivationId gated_delta_net(GraphBuilder& builder, const std::string& module, ActivationId x);

/// Appends the feed-forward sublayer of `block` on `x`, and returns its sum with `residual`. In an
/// MoE layer, this ends the block's unit and begins the experts' unit.
ActivationId feed_forward(GraphBuilder& builder, const std::string& block, ActivationId x,
                          ActivationId residual, const LayerConfig& layer);

}  // namespace shardfit
