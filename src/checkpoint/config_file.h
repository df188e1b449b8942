// Reads a model's config.json.
#pragma once

#include <string>

#include "base/json.h"
#include "hub/source.h"

namespace shardfit {

/// Returns the top-level object of config.json. Error messages refer to the model as `name`.
Json read_config(hub::Source& source, const std::string& name);

}  // namespace shardfit
