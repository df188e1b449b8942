#pragma once

#include "base/json.h"

namespace shardfit {

/// Reads a file that Python wrote, whose `json` also has Infinity, -Infinity and NaN. They become
/// `{"__float__": "Infinity"}` and so on, as transformers 5 spells them.
Json read_python_json(const std::filesystem::path& path, uint64_t limit);

}  // namespace shardfit
