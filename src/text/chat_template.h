#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "text/tokenizer_config.h"

namespace shardfit::text {

struct Conversation {
  Json messages;                    ///< A list of objects.
  Json tools;                       ///< Null or a list.
  Json::Object variables;           ///< More for the template, such as `enable_thinking`.
  bool keeps_null_content = false;  ///< Otherwise the template sees no null member of a message.
};

/// A model's chat template with its special tokens, rendered as transformers renders it.
class ChatTemplate {
 public:
  /// Nothing if the model has no template. `config` is that of the same folder. The special tokens
  /// are those of `tokens`, which differs where an adapter has a config but no template.
  static std::optional<ChatTemplate> load(const FileFinder& find_file,
                                          const TokenizerConfig& config,
                                          const TokenizerConfig& tokens);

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
