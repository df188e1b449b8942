// Makes a saved model stop at the tokens that it was trained to end its answers with.
#pragma once

#include <span>

#include "base/file.h"
#include "base/numeric.h"

namespace shardfit::train {

/// Adds the tokens that `eos_token_id` lacks, in the folder's config and its generation config.
void add_end_tokens(const fs::path& folder, std::span<const TokenId> tokens);

}  // namespace shardfit::train
