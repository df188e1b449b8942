// Parses pre-tokenized rows: `input_ids`, and the columns that TRL's SFTTrainer reads with them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/row.h"

namespace shardfit::text {

/// Whether a key holds labels, a loss mask or the packing of `input_ids`.
bool is_token_column(std::string_view key);

/// Parses a row, and drops the tokens whose `attention_mask` is 0.
Row parse_token_row(const JsonField& row, std::string where);

/// Returns whether each token is a training target. The result is empty if the row has neither
/// labels nor masks.
std::vector<bool> read_loss_mask(const Row& row);

/// Returns the sequences that are packed into the row. They must not attend to each other.
std::vector<Range> packed_sequences(const Row& row);

}  // namespace shardfit::text
