// Readers for JSON, CSV and pre-tokenized rows, and the helpers for row keys that they share.
#pragma once

#include <array>
#include <memory>
#include <string_view>

#include "text/data/text_file.h"
#include "text/prompt_encoder.h"

namespace shardfit::text {

/// A row has exactly one of these keys.
constexpr std::array<std::string_view, 4> kContentKeys = {"text", "messages", "prompt",
                                                          "input_ids"};
constexpr std::string_view kContentKeysInWords = "'text', 'messages', 'prompt' or 'input_ids'";

/// Looks up an optional key, ignoring case. An exact lookup would skip a key such as "Completion",
/// and so silently change the tokens. The keys in `kContentKeys` do not need this, because a row
/// without one is an error.
JsonField find_ignoring_case(const JsonField& row, std::string_view key);

/// Whether a lower-case key can affect a row, and so must be passed to `parse_row`.
bool is_row_key(std::string_view key);

/// Whether a key holds labels, a loss mask or the packing of `input_ids`.
bool is_token_column(std::string_view key);
/// Parses a row of `input_ids`, and drops the tokens whose `attention_mask` is 0.
Row parse_token_row(const JsonField& row, std::string where);
/// Returns one sample for each sequence that is packed into a row of `input_ids`.
std::vector<Sample> token_samples(const Row& row, RowUse use);

/// Throws InputError if `bytes` exceeds the size limit for a row.
void check_row_size(uint64_t bytes, std::string_view where);

/// Reads a JSON array if the text starts with "[", and JSON Lines otherwise.
std::unique_ptr<RowReader> read_json_rows(TextFile file);

/// Uses `default_separator` unless the header shows another separator.
std::unique_ptr<RowReader> read_csv_rows(TextFile file, char default_separator);

}  // namespace shardfit::text
