#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/row.h"

// Rows of `input_ids`, with the columns that TRL's SFTTrainer reads beside them.
namespace shardfit::text {

/// Whether a key holds labels, a loss mask or the packing of `input_ids`.
bool is_token_column(std::string_view key);

/// Leaves out the tokens whose `attention_mask` is 0.
Row parse_token_row(const JsonField& row, std::string where);

/// For each id, whether it is a target. Empty if the row does not say.
std::vector<bool> marked_targets(const Row& row);

/// The sequences that are packed into the row. They must not attend to each other.
std::vector<Range> packed_sequences(const Row& row);

}  // namespace shardfit::text
