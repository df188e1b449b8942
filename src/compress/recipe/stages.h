// Splits a recipe with several stages into training parts and one-shot parts.
#pragma once

#include <filesystem>
#include <vector>

#include "base/json.h"

namespace shardfit {

/// One training stage, or a run of consecutive one-shot stages, as a recipe of its own.
struct RecipePart {
  bool trains = false;
  Json document;
};

/// Splits a recipe into parts. Throws InputError if any part uses an unsupported setting.
std::vector<RecipePart> recipe_parts(const Json& document, const std::string& where);
/// Returns false without reading if `path` is a pipe, because a pipe can be read only once.
bool has_training_stage(const std::filesystem::path& path);

}  // namespace shardfit
