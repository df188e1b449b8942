#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"

namespace shardfit::text {

/// Gives the local path of one of a model's files, or nothing if the model lacks it. The second
/// argument is the most bytes that the file may have.
using FileFinder =
    std::function<std::optional<std::filesystem::path>(const std::string&, uint64_t)>;

struct Conversation {
  Json messages;           ///< A list of objects.
  Json tools;              ///< Null or a list.
  Json::Object variables;  ///< More for the template, such as `enable_thinking`.
};

/// A model's chat template with its special tokens, rendered as transformers renders it.
class ChatTemplate {
 public:
  /// Nothing if the model has no template.
  static std::optional<ChatTemplate> load(const FileFinder& find_file);

  /// Every file that `load` may ask for.
  static std::vector<std::string> file_names();

  /// What the template raises is an InputError with its message.
  std::string render(const Conversation& conversation, bool add_generation_prompt) const;
  /// Whether its source has the word. It cannot know of what it never names.
  bool mentions(std::string_view word) const;

 private:
  struct Parts;
  std::shared_ptr<const Parts> parts_;
};

}  // namespace shardfit::text
