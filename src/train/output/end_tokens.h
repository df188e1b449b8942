// Makes a saved model stop at the tokens that it was trained to end its answers with.
#pragma once

#include <span>

#include "base/file.h"
#include "base/numeric.h"

namespace shardfit::train {

/// Adds any missing `tokens` to `eos_token_id` in config.json and generation_config.json.
void add_end_tokens(const fs::path& folder, std::span<const TokenId> tokens);

}  // namespace shardfit::train
