#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

#include "checkpoint/any_model.h"
#include "checkpoint/output_folder.h"

namespace shardfit {

constexpr const char* kRecipeFile = "recipe.yaml";

/// Whether loaders would take a file of that name for the weights of the model in its folder, for
/// any part of it, or for its code.
bool is_weight_file(std::string_view name);
bool is_model_file(std::string_view name);
bool is_model_code(std::string_view name);

/// Copies all that lies beside the weights and the config and is no weights: tokenizer, templates,
/// processors, code, licence. A recipe would tell of another model, and stays. A hub is not asked
/// for a list, so of a hub model these are the usual files and what is cached.
void copy_side_files(const AnyModel& model, const OutputFolder& output);

}  // namespace shardfit
