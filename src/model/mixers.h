// Builds the token mixers, through which a token sees earlier tokens: attention (with GQA), MLA and
// the gated delta-net.

#pragma once

#include <map>

#include "model/step_writer.h"

/// Each function appends the nodes of `module`, from the normalized hidden state `x` up to the
/// input of the output projection.
namespace shardfit::mixer {

/// The keys, values and KV cache of a layer, for the later layers that share them.
struct KeysAndValues {
  ValueId keys = 0;
  ValueId values = 0;
  int state = 0;
};

/// `cached` holds the keys and values of earlier layers by index, and this layer adds its own.
ValueId attention(StepWriter& writer, const std::string& module, ValueId x, int index,
                  std::map<int, KeysAndValues>& cached);
ValueId latent_attention(StepWriter& writer, const std::string& module, ValueId x,
                         const LayerSpec& layer);
ValueId delta_net(StepWriter& writer, const std::string& module, ValueId x);

}  // namespace shardfit::mixer
