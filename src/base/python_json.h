#pragma once

#include "base/json.h"

namespace shardfit {

/// Reads a file that Python wrote, whose `json` also has Infinity, -Infinity and NaN. They become
/// `{"__float__": "Infinity"}` and so on, as transformers 5 spells them.
Json read_python_json(const std::filesystem::path& path, uint64_t limit);

/// "NaN" and so on for one of those objects, and else null.
const std::string* python_constant(const Json& json);

}  // namespace shardfit
