#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/generation_settings.h"
#include "server/tool_calls.h"
#include "text/codec.h"

namespace shardfit::server {

/// What the bodies of requests are read against.
struct Offer {
  text::Codec& codec;
  const GenerationSettings& defaults;
  int64_t vocabulary = 0;
  int64_t context = 0;
};

/// A request for completions, checked and tokenized. Each prompt gets `copies` choices.
struct Order {
  struct Prompt {
    std::vector<TokenId> ids;
    std::string echo;
  };

  int64_t choices() const { return std::ssize(prompts) * copies; }

  bool is_chat = false;
  std::vector<Prompt> prompts;
  int64_t copies = 1;
  GenerationSettings settings;
  std::optional<int64_t> top_logprobs;
  bool echoes = false;
  bool streams = false;
  bool streams_usage = false;
  bool returns_token_ids = false;
  std::vector<Tool> tools;  ///< Whose calls are looked for.
  bool calls_one_tool = false;
};

// What is wrong with a body, or would change the result and is not supported, is an InputError.
Order read_completion(const Json& document, const Offer& offer);
Order read_chat(const Json& document, const Offer& offer);
std::vector<TokenId> tokenize(const Json& document, const Offer& offer);
std::string detokenize(const Json& document, const Offer& offer);

}  // namespace shardfit::server
