#pragma once

#include <string>
#include <vector>

#include "model/sketch_names.h"

namespace shardfit {

/// A module that is placed under one key, with all the tensors below it.
struct Module {
  std::string name;
  std::vector<NamedTensor> tensors;

  uint64_t bytes() const;
};

/// A checkpoint's tensors in the modules of a language model. One that it lacks has no name.
struct Outline {
  Module embedding;
  std::vector<Module> before;  ///< Tables of positions, an encoder's blocks.
  std::vector<Module> blocks;  ///< The largest list of them, outside the towers if there is one.
  std::vector<Module> after;   ///< Towers, projectors and all else.
  Module final_norm;
  Module head;

  const TensorInfo* table = nullptr;  ///< Of the embedding.
  bool tied = false;                  ///< The head multiplies by the table, and has no copy of it.
  std::vector<std::string> aliases;   ///< Modules that store nothing, and go with the embedding.
  std::vector<Module> unloaded;       ///< What transformers leaves in the files.
};

Outline find_outline(const AnyConfig& config, const Checkpoint& checkpoint);

/// The routed experts of a block.
struct RoutedExperts {
  std::string module;
  int64_t count = 0;
  std::vector<TensorInfo> each;  ///< One expert's tensors, or its slices, with their loaded names.
  std::vector<std::string> siblings;  ///< The modules that hold the rest of the block.
  std::vector<NamedTensor> rest;
};

/// Nothing, unless they are all alike and a device map can part them from the rest of the block.
std::optional<RoutedExperts> find_experts(const Module& block);

/// Refuses a name that could not be a key of a device map, which transformers reads as a pattern.
void check_key(const Checkpoint& checkpoint, std::string_view key);

}  // namespace shardfit
