// Sorts the tensors of any checkpoint into an embedding, blocks, experts, a final norm and an LM
// head.

#pragma once

#include <string>
#include <vector>

#include "model/generic/loaded_names.h"

namespace shardfit {

/// A module that a device map places as a whole, and all the tensors in it.
struct Module {
  std::string name;
  std::vector<NamedTensor> tensors;
};

/// A checkpoint's tensors, grouped into the modules of a language model. A module that the
/// checkpoint lacks has an empty name.
struct Outline {
  Module embedding;
  /// Modules before `blocks`: position embeddings and an encoder's blocks.
  std::vector<Module> before;
  /// The largest list of blocks in the model. Lists outside the vision and audio towers are
  /// preferred.
  std::vector<Module> blocks;
  std::vector<Module> after;  ///< Vision and audio towers, projectors and all other modules.
  Module final_norm;
  Module lm_head;

  const TensorInfo* embedding_weight = nullptr;
  bool tied = false;  ///< The LM head uses the embedding's weight, and has no copy of it.
  /// Modules that have no tensors in the checkpoint. They are placed with the embedding.
  std::vector<std::string> aliases;
  std::vector<Module> unloaded;  ///< Modules that transformers does not load.
};

Outline find_outline(const HfConfig& config, const Checkpoint& checkpoint);

/// The routed experts of a block.
struct MoeTensors {
  std::string module;
  int64_t count = 0;
  /// The tensors of one expert, named as transformers names them after loading. If the experts are
  /// fused, these are one expert's slices.
  std::vector<TensorInfo> per_expert;
  std::vector<std::string> siblings;  ///< The modules that hold the rest of the block.
  std::vector<NamedTensor> rest;
};

/// Returns nullopt if the experts differ from each other, or if a device map cannot place them
/// separately from the rest of the block.
std::optional<MoeTensors> find_experts(const Module& block);

/// Rejects a module name that has special characters, because transformers treats a device map's
/// keys as patterns.
void check_device_map_key(const Checkpoint& checkpoint, std::string_view key);

}  // namespace shardfit
