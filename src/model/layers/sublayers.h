// Builds the sublayers of a transformer block: attention, MLA, the gated delta-net, and the MLP or
// MoE.

#pragma once

#include <map>

#include "model/graph/graph_builder.h"

namespace shardfit {

/// A layer's keys, values and KV cache. Later layers may share them.
struct KeysAndValues {
  ActivationId keys = 0;
  ActivationId values = 0;
  int state = 0;
};

/// Each of the next three functions appends the nodes of `module`, except its output projection.
/// `x` is the normalized hidden state. `cached` maps the index of each earlier layer to its keys
/// and values, and this layer adds its own entry.
ActivationId softmax_attention(GraphBuilder& builder, const std::string& module, ActivationId x,
                               int index, std::map<int, KeysAndValues>& cached);
ActivationId mla_attention(GraphBuilder& builder, const std::string& module, ActivationId x,
                           const LayerConfig& layer);
ActivationId gated_delta_net(GraphBuilder& builder, const std::string& module, ActivationId x);

/// Appends the MLP or MoE of `block`, with input `x`. Returns its output plus `residual`. In an MoE
/// layer, the experts begin a new placement unit.
ActivationId feed_forward(GraphBuilder& builder, const std::string& block, ActivationId x,
                          ActivationId residual, const LayerConfig& layer);

}  // namespace shardfit
