// Parses YAML into a `Json` value, with limits on size and depth.
#pragma once

#include <string>
#include <string_view>

#include "base/json.h"

namespace shardfit {

/// Follows YAML 1.2, so 2:4 is a string. Python's True, False and None are accepted too.
Json parse_yaml(std::string_view text, const std::string& where);

}  // namespace shardfit
