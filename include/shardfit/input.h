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

/// What a model is given: one row of the command line's `--input`.
class Input {
 public:
  /// Gets the tokenizer's special tokens, and no chat template.
  static Input text(std::string text);
  /// One user turn, through the chat template.
  static Input prompt(std::string prompt);
  static Input messages(const std::vector<Message>& messages);
  static Input token_ids(std::vector<int32_t> ids);
  /// Any row, tools and template variables included, as a JSON object.
  static Input from_json(std::string_view row);

  /// Calls `take` with each row of a JSON Lines file; "-" is standard input.
  static void read_rows(const std::filesystem::path& path, const std::function<void(Input)>& take);

 private:
  friend class ModelFiles;
  friend class Model;
  explicit Input(text::Row row);

  std::shared_ptr<const text::Row> row_;
};

}  // namespace shardfit
