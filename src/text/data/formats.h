#pragma once

#include <array>
#include <memory>
#include <string_view>

#include "text/data/text_file.h"
#include "text/row.h"

namespace shardfit::text {

/// A row has exactly one of these.
constexpr std::array<std::string_view, 4> kContentKeys = {"text", "messages", "prompt",
                                                          "input_ids"};
constexpr std::string_view kContentKeysInWords = "'text', 'messages', 'prompt' or 'input_ids'";

/// Finds a key that goes with a content key. A misspelled content key is an error, but passing over
/// a "Completion" would change the tokens in silence.
JsonField in_any_case(const JsonField& row, std::string_view key);

/// Whether a key, in lower case, can change what a row gives, and so must reach `parse_row`.
bool is_row_key(std::string_view key);

/// An InputError if a row of `bytes` is past the limit.
void check_row_size(uint64_t bytes, std::string_view where);

/// A JSON array if the text starts with "[", else JSON Lines.
std::unique_ptr<RowReader> read_json_rows(TextFile file);

/// `usual_separator` holds unless the header shows another.
std::unique_ptr<RowReader> read_csv_rows(TextFile file, char usual_separator);

}  // namespace shardfit::text
