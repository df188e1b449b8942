// Builds the parts of OpenAI-format JSON responses: errors, ids, tool calls and logprobs.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/json.h"
#include "engine/sampler.h"
#include "server/http.h"
#include "server/tool_calls.h"
#include "text/tokenizer.h"

namespace shardfit::server {

Json error_json(int status, std::string_view message);
HttpResponse error_response(int status, std::string_view message);
/// Returns `prefix` followed by 16 random hex digits.
std::string new_id(std::string_view prefix);
Json call_json(const ToolCall& call, int64_t index);
/// Serializes an object without its closing brace, so that more members can be appended.
LazyText unclosed_object(const Json& object);
LazyText ids_json(std::vector<TokenId> ids);

/// Collects one choice's logprobs until they are sent. Without a tokenizer, tokens are shown as
/// "token_id:N".
class Logprobs {
 public:
  Logprobs(const text::Tokenizer* tokenizer, bool is_chat)
      : tokenizer_(tokenizer), is_chat_(is_chat) {}

  /// Adds the first token of a prompt, which has no logprob.
  void add_unscored(TokenId token) { unscored_ = token; }
  void add(std::span<const TokenScore> scores);
  /// Removes the collected logprobs and returns them as JSON. The tokenizer must outlive the
  /// result.
  LazyText take();

 private:
  struct Table;

  const text::Tokenizer* tokenizer_;
  bool is_chat_;
  int64_t characters_ = 0;  // Number of characters in the tokens already taken, for `text_offset`.
  std::optional<TokenId> unscored_;
  // [tokens, width_]: each token's own logprob, followed by the top logprobs at its position.
  std::vector<std::pair<TokenId, float>> scores_;
  size_t width_ = 1;
};

}  // namespace shardfit::server
