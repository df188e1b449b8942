// Builds the token mixers, through which a token sees earlier tokens: attention (with GQA), MLA and
// the gated delta-net.

#pragma once

#include <map>

#include "model/graph/graph_builder.h"

/// Each function appends the nodes of `module`, from the normalized hidden state `x` up to the
/// input of the output projection.
namespace shardfit::mixer {

/// The keys, values and KV cache of a layer, for the later layers that share them.
struct KeysAndValues {
  ActivationId keys = 0;
  ActivationId values = 0;
  int state = 0;
};

/// `cached` holds the keys and values of earlier layers by index, and this layer adds its own.
ActivationId attention(GraphBuilder& builder, const std::string& module, ActivationId x, int index,
                       std::map<int, KeysAndValues>& cached);
ActivationId mla_attention(GraphBuilder& builder, const std::string& module, ActivationId x,
                           const LayerConfig& layer);
ActivationId gated_delta_net(GraphBuilder& builder, const std::string& module, ActivationId x);

}  // namespace shardfit::mixer
