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

/// One input to a model, from a flag, a file or the API.
struct Row {
  /// Gets the tokenizer's special tokens and no template.
  struct Text {
    std::string text;
  };
  /// One user turn through the template; with a completion, the assistant's answer follows.
  struct Prompt {
    std::string prompt;
    std::optional<std::string> completion;
    std::optional<std::string> system;
  };
  using Ids = std::vector<TokenId>;

  std::variant<Text, Prompt, Conversation, Ids> content;
  std::string where;  ///< For errors: "rows.jsonl line 3".
  /// The labels, masks and packing beside ids. They are unchecked, since only data sets use them.
  Json::Object columns;
  /// The error for training on this row, if it has a key that training cannot follow.
  std::string unfollowed;
};

/// Reads an object with one of `text`, `messages`, `prompt` and `input_ids`. Null counts as absent
/// and unknown keys are ignored.
Row parse_row(const Json& object, std::string where);

/// Rows, read one at a time in bounded memory.
class RowReader {
 public:
  virtual ~RowReader() = default;
  virtual std::optional<Row> next() = 0;
};

/// JSON Lines, from a file or a pipe; "-" is standard input.
std::unique_ptr<RowReader> open_json_lines(const std::filesystem::path& path);

}  // namespace shardfit::text
