// A model input before tokenization, and readers that parse such rows from JSON.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/json.h"
#include "base/numeric.h"
#include "text/chat_template.h"

namespace shardfit::text {

/// A row comes from a flag, a file or the API.
struct Row {
  /// Plain text. The tokenizer adds its special tokens, and no chat template is applied.
  struct Text {
    std::string text;
  };
  /// One user turn, rendered with the chat template. `completion` is the assistant's answer.
  struct Prompt {
    std::string prompt;
    std::optional<std::string> completion;
    std::optional<std::string> system;
  };
  using Ids = std::vector<TokenId>;

  std::variant<Text, Prompt, Conversation, Ids> content;
  std::string where;  ///< Location for error messages, such as "rows.jsonl line 3".
  /// The label, mask and packing columns that accompany `input_ids`. They are not validated here,
  /// because only data sets use them.
  Json::Object columns;
  /// The error to raise if this row is used for training. It is set if the row has a key that
  /// should affect training but is not supported.
  std::string training_error;
};

/// Parses an object that has exactly one of `text`, `messages`, `prompt` and `input_ids`. A null
/// value counts as absent, and unknown keys are ignored.
Row parse_row(const Json& object, std::string where);

/// Reads rows one at a time, with bounded memory.
class RowReader {
 public:
  virtual ~RowReader() = default;
  virtual std::optional<Row> next() = 0;
};

/// Opens JSON Lines from a file or a pipe. "-" is standard input.
std::unique_ptr<RowReader> open_json_lines(const std::filesystem::path& path);

}  // namespace shardfit::text
