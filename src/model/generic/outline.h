// Sorts the tensors of any checkpoint into an embedding, blocks, experts, a final norm and an LM
// head.

#pragma once

#include <string>
#include <vector>

#include "model/generic/loaded_names.h"

namespace shardfit {

/// A module that has one key in a device map, with all the tensors below it.
struct Module {
  std::string name;
  std::vector<NamedTensor> tensors;
};

/// A checkpoint's tensors, grouped into the modules of a language model. A module that the
/// checkpoint lacks has an empty name.
struct Outline {
  Module embedding;
  std::vector<Module> before;  ///< Position embeddings and an encoder's blocks.
  /// The largest list of blocks, preferring lists outside the vision and audio towers.
  std::vector<Module> blocks;
  std::vector<Module> after;  ///< Towers, projectors and everything else.
  Module final_norm;
  Module lm_head;

  const TensorInfo* embedding_weight = nullptr;
  bool tied = false;  ///< The LM head uses the embedding's weight, and has no copy of it.
  /// Modules that store nothing and are placed with the embedding.
  std::vector<std::string> aliases;
  std::vector<Module> unloaded;  ///< Modules that transformers does not load.
};

Outline find_outline(const HfConfig& config, const Checkpoint& checkpoint);

/// The routed experts of a block.
struct MoeTensors {
  std::string module;
  int64_t count = 0;
  /// The tensors of one expert, or its slices of the fused tensors, under their loaded names.
  std::vector<TensorInfo> per_expert;
  std::vector<std::string> siblings;  ///< The modules that hold the rest of the block.
  std::vector<NamedTensor> rest;
};

/// Returns nothing unless all experts are alike and a device map can separate them from the rest of
/// the block.
std::optional<MoeTensors> find_experts(const Module& block);

/// Rejects a name that cannot be a key of a device map, since transformers reads keys as patterns.
void check_device_map_key(const Checkpoint& checkpoint, std::string_view key);

}  // namespace shardfit
