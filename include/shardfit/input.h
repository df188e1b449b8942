// An input to a model: text, a chat prompt, messages or token ids.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace shardfit {

namespace text {
struct Row;
}

struct Message {
  std::string role;
  std::string content;
};

/// One input to a model. It corresponds to one row of the command line's `--input` file.
class Input {
 public:
  /// Plain text. The tokenizer adds its special tokens, and no chat template is applied.
  static Input text(std::string text);
  /// One user turn, rendered with the chat template.
  static Input prompt(std::string prompt);
  static Input messages(const std::vector<Message>& messages);
  static Input token_ids(std::vector<int32_t> ids);
  /// Parses one row of an `--input` file. The row may include tools and chat template variables.
  static Input from_json(std::string_view row);

  /// Calls `take` with each row of a JSON Lines file. "-" is standard input.
  static void read_rows(const std::filesystem::path& path, const std::function<void(Input)>& take);

 private:
  friend class ModelFiles;
  friend class Model;
  explicit Input(text::Row row);

  std::shared_ptr<const text::Row> row_;
};

}  // namespace shardfit
