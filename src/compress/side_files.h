#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

#include "compress/any_model.h"

namespace shardfit {

/// Whether loaders would take a file of that name for the weights of the model in its folder, for
/// any part of it, or for its code.
bool is_weight_file(std::string_view name);
bool is_model_file(std::string_view name);
bool is_model_code(std::string_view name);

/// All that lies beside the weights and the config and is no weights: tokenizer, templates,
/// processors, code, licence. The paths start from the model's folder. A hub is not asked for a
/// list, so of a hub model these are the usual files and what is cached.
std::vector<std::filesystem::path> fetch_side_files(const AnyModel& model);

}  // namespace shardfit
