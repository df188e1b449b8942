// Loads and renders a model's Jinja chat template.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "text/tokenizer_config.h"

namespace shardfit::text {

struct Conversation {
  Json messages;           ///< A list of objects.
  Json tools;              ///< Null or a list.
  Json::Object variables;  ///< Extra template variables, such as `enable_thinking`.
  /// Null members of a message are removed before rendering. This flag keeps a null `content`.
  bool keeps_null_content = false;
};

/// A model's chat template with its special tokens, rendered as transformers renders it.
class ChatTemplate {
 public:
  /// Returns nullopt if the model has no template. `config` is the tokenizer config in the
  /// template's folder. `tokens` supplies the special tokens. The two differ when an adapter has a
  /// tokenizer config but no template.
  static std::optional<ChatTemplate> load(const FileFinder& find_file,
                                          const TokenizerConfig& config,
                                          const TokenizerConfig& tokens);

  /// Returns the name of every file that `load` may request.
  static std::vector<std::string> file_names();

  /// Throws an InputError with the template's message if the template raises an exception.
  std::string render(const Conversation& conversation, bool add_generation_prompt) const;
  /// Whether the template's source contains `word`. A template cannot use a variable that it never
  /// names.
  bool mentions(std::string_view word) const;

 private:
  struct Parts;
  std::shared_ptr<const Parts> parts_;
};

}  // namespace shardfit::text
