// Reads JSON written by Python, which may contain Infinity, -Infinity and NaN.
#pragma once

#include "base/json.h"

namespace shardfit {

/// Reads a JSON file. Each non-finite constant becomes an object such as `{"__float__":
/// "Infinity"}`, which is how transformers 5 writes it.
Json read_python_json(const std::filesystem::path& path, uint64_t limit);

/// Returns the name of the constant, such as "NaN", if `json` is a `__float__` object. Returns null
/// otherwise.
const std::string* python_constant(const Json& json);

}  // namespace shardfit
