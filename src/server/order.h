// Parses and validates the JSON bodies of completion, chat, tokenize and detokenize requests.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/generation_settings.h"
#include "server/tool_calls.h"
#include "text/prompt_encoder.h"

namespace shardfit::server {

/// The properties of the model that are needed to validate and tokenize a request.
struct Offer {
  text::PromptEncoder& codec;
  const GenerationSettings& defaults;
  int64_t vocabulary = 0;
  int64_t context = 0;
};

/// A validated and tokenized completion or chat request.
struct Order {
  struct Prompt {
    std::vector<TokenId> ids;
    std::string echo;
  };

  int64_t choices() const { return std::ssize(prompts) * copies; }

  bool is_chat = false;
  std::vector<Prompt> prompts;
  /// The request's `n`.
  int64_t copies = 1;
  GenerationSettings settings;
  std::optional<int64_t> top_logprobs;
  bool echoes = false;
  bool streams = false;
  bool streams_usage = false;
  bool returns_token_ids = false;
  std::vector<Tool> tools;  ///< The tools whose calls are parsed out of the generated text.
  bool calls_one_tool = false;
};

// These functions throw InputError for an invalid body, and for an unsupported parameter that would
// change the result.
Order read_completion(const Json& document, const Offer& offer);
Order read_chat(const Json& document, const Offer& offer);
std::vector<TokenId> tokenize(const Json& document, const Offer& offer);
std::string detokenize(const Json& document, const Offer& offer);

}  // namespace shardfit::server
