#pragma once

#include <string>
#include <vector>

#include "model/description.h"

namespace shardfit {

/// A model that can be planned but not run. Its steps are stand-ins: they hold the stored bytes
/// exactly, and give an estimate of activations and time.
struct Sketch {
  /// An end that the checkpoint lacks is a unit with no module and no bytes.
  Description model;
  std::vector<std::string> estimated;  ///< Sentences, as `Plan` has them.
  std::vector<std::string> unknown;
};

/// Describes a checkpoint of any architecture, from its config and its tensors' names and shapes.
Sketch sketch(const JsonField& config, const Checkpoint& checkpoint);

}  // namespace shardfit
