// Parses and validates the JSON bodies of completion, chat, tokenize and detokenize requests.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/generation_settings.h"
#include "server/tool_calls.h"
#include "text/prompt_encoder.h"

namespace shardfit::server {

struct ServedModel {
  text::PromptEncoder& prompt_encoder;
  const GenerationSettings& defaults;
  int64_t vocab_size = 0;
  int64_t context = 0;
};

/// A validated and tokenized completion or chat request.
struct CompletionRequest {
  struct Prompt {
    std::vector<TokenId> ids;
    std::string echo_text;
  };

  int64_t choices() const { return std::ssize(prompts) * choices_per_prompt; }

  bool is_chat = false;
  std::vector<Prompt> prompts;
  /// The request's `n`.
  int64_t choices_per_prompt = 1;
  GenerationSettings settings;
  std::optional<int64_t> top_logprobs;
  bool echo = false;
  bool stream = false;
  bool include_usage = false;
  bool return_token_ids = false;
  std::vector<Tool> tools;  ///< The tools whose calls are parsed out of the generated text.
  bool single_tool_call = false;
};

// These functions throw InputError for an invalid body, and for an unsupported parameter that would
// change the result.
CompletionRequest read_completion(const Json& document, const ServedModel& model);
CompletionRequest read_chat(const Json& document, const ServedModel& model);
std::vector<TokenId> tokenize(const Json& document, const ServedModel& model);
std::string detokenize(const Json& document, const ServedModel& model);

}  // namespace shardfit::server
