#pragma once

#include <string>
#include <string_view>

#include "base/json.h"

namespace shardfit {

/// YAML 1.2, so that 2:4 is a text, and with Python's True, False and None.
Json parse_yaml(std::string_view text, const std::string& where);

}  // namespace shardfit
