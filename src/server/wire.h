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

/// The shapes of OpenAI's JSON.
namespace shardfit::server {

Json error_json(int status, std::string_view message);
HttpResponse error_response(int status, std::string_view message);
/// `prefix` and random letters.
std::string new_id(std::string_view prefix);
Json call_json(const ToolCall& call, int64_t index);
/// An object without its closing brace, so that more members can follow.
LazyText unclosed(const Json& object);
LazyText ids_json(std::vector<TokenId> ids);

/// Gathers one choice's logprobs until they are sent. Without a tokenizer, tokens go by their ids.
class Logprobs {
 public:
  Logprobs(const text::Tokenizer* tokenizer, bool is_chat)
      : tokenizer_(tokenizer), is_chat_(is_chat) {}

  /// For the first of a prompt, which has no score.
  void add_unscored(TokenId token) { unscored_ = token; }
  void add(std::span<const TokenScore> scores);
  /// All since the last call, as JSON. The tokenizer must outlive it.
  LazyText take();

 private:
  struct Table;

  const text::Tokenizer* tokenizer_;
  bool is_chat_;
  int64_t characters_ = 0;  // Of the tokens that were taken.
  std::optional<TokenId> unscored_;
  std::vector<std::pair<TokenId, float>> scores_;  // For each token its own, then the likeliest.
  size_t width_ = 1;
};

}  // namespace shardfit::server
