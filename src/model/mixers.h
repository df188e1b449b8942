#pragma once

#include <map>

#include "model/step_writer.h"

/// What lets a token see the earlier ones. Each writes the steps of `module` from the normed hidden
/// state up to the input of its last projection.
namespace shardfit::mixer {

/// What a layer's attention has for later layers that share it.
struct KeysAndValues {
  ValueId keys = 0;
  ValueId values = 0;
  int state = 0;
};

/// `cached` has those of the earlier layers, and gets this one's.
ValueId attention(StepWriter& writer, const std::string& module, ValueId x, int index,
                  std::map<int, KeysAndValues>& cached);
ValueId latent_attention(StepWriter& writer, const std::string& module, ValueId x,
                         const LayerSpec& layer);
ValueId delta_net(StepWriter& writer, const std::string& module, ValueId x);

}  // namespace shardfit::mixer
