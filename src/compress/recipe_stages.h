#pragma once

#include <filesystem>
#include <vector>

#include "base/json.h"

namespace shardfit {

/// A stage of a recipe that trains, or the one-shot stages between two such, as a recipe of their
/// own.
struct RecipePart {
  bool trains = false;
  Json document;
};

/// What is not supported, in any part, is an InputError.
std::vector<RecipePart> recipe_parts(const Json& document, const std::string& where);
/// False for a pipe, which can be read only once.
bool has_training_stage(const std::filesystem::path& path);

}  // namespace shardfit
