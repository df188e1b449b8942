#pragma once

#include <string>

#include "base/json.h"
#include "hub/source.h"

namespace shardfit {

/// The object in a model's config.json. Errors call the model `name`.
Json read_config(hub::Source& source, const std::string& name);

}  // namespace shardfit
