#pragma once

#include <optional>
#include <span>
#include <string>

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

/// Gathers one choice's logprobs until they are sent. Without a tokenizer, tokens go by their ids.
class Logprobs {
 public:
  Logprobs(const text::Tokenizer* tokenizer, bool is_chat)
      : tokenizer_(tokenizer), is_chat_(is_chat) {}

  /// For the first of a prompt, which has no score.
  void add_unscored(TokenId token);
  void add(std::span<const TokenScore> scores);
  /// All since the last call.
  Json take();

 private:
  std::string bytes_of(TokenId token) const;
  std::string text_of(TokenId token) const;
  Json::Object chat_entry(TokenId token, float logprob) const;
  void add_token(TokenId token, Json logprob, Json top);

  const text::Tokenizer* tokenizer_;
  bool is_chat_;
  int64_t characters_ = 0;
  Json::Array tokens_;  // For a chat, whole entries.
  Json::Array logprobs_;
  Json::Array tops_;
  Json::Array offsets_;
};

}  // namespace shardfit::server
