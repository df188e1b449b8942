// Loads and renders a model's Jinja chat template.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "text/tokenizer_config.h"

namespace shardfit::text {

namespace jinja {
struct Program;
}

/// The keys that may hold a message's reasoning. If several are present, the last one listed wins.
inline constexpr std::array kReasoningKeys = {"reasoning", "thinking", "reasoning_content"};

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
  /// Like `render`, but returns nullopt instead of throwing an InputError.
  std::optional<std::string> try_render(const Conversation& conversation,
                                        bool add_generation_prompt) const;
  /// Whether the template's source contains `word`. A template cannot use a variable that it never
  /// names.
  bool mentions(std::string_view word) const;

 private:
  struct Source {
    std::string text;
    std::string name;
  };

  void read_config(const Json& config, const char* file);

  std::optional<Source> default_;
  std::shared_ptr<const jinja::Program> default_program_;
  // The tool template is parsed on use, so an error in it does not break chats without tools.
  std::optional<Source> tool_use_;
  std::map<std::string, std::string> tokens_;
  bool needs_content_parts_ = false;  // The template ignores `content` that is a string.
};

}  // namespace shardfit::text
