#include "server/wire.h"

#include <algorithm>
#include <random>
#include <utility>

#include "base/error.h"
#include "base/strings.h"

namespace shardfit::server {

Json error_json(int status, std::string_view message) {
  const char* type = status >= 500   ? "server_error"
                     : status == 429 ? "rate_limit_error"
                                     : "invalid_request_error";
  return Json::Object{
      {"error", Json::Object{{"message", std::string(message)},
                             {"type", type},
                             {"param", nullptr},
                             {"code", status == 401 ? Json("invalid_api_key") : Json()}}}};
}

HttpResponse error_response(int status, std::string_view message) {
  return {status, error_json(status, message).dump()};
}

std::string new_id(std::string_view prefix) {
  thread_local std::mt19937_64 random(std::random_device{}());
  return fmt::format("{}{:016x}", prefix, random());
}

Json call_json(const ToolCall& call, int64_t index) {
  return Json::Object{
      {"index", index},
      {"id", new_id("call_")},
      {"type", "function"},
      {"function", Json::Object{{"name", call.name}, {"arguments", call.arguments}}}};
}

std::string Logprobs::bytes_of(TokenId token) const {
  return tokenizer_ != nullptr ? tokenizer_->bytes_of(token) : fmt::format("token_id:{}", token);
}

std::string Logprobs::text_of(TokenId token) const {
  const std::string bytes = bytes_of(token);
  return is_utf8(bytes) ? bytes : "bytes:" + printable(bytes);
}

Json::Object Logprobs::chat_entry(TokenId token, float logprob) const {
  Json::Array bytes;
  for (const char byte : bytes_of(token)) bytes.emplace_back(static_cast<uint8_t>(byte));
  return {{"token", text_of(token)}, {"logprob", double{logprob}}, {"bytes", std::move(bytes)}};
}

void Logprobs::add_token(TokenId token, Json logprob, Json top) {
  tokens_.emplace_back(text_of(token));
  logprobs_.push_back(std::move(logprob));
  tops_.push_back(std::move(top));
  offsets_.emplace_back(characters_);
  characters_ +=
      std::ranges::count_if(bytes_of(token), [](char byte) { return (byte & 0xc0) != 0x80; });
}

void Logprobs::add_unscored(TokenId token) {
  add_token(token, nullptr, nullptr);
}

void Logprobs::add(std::span<const TokenScore> scores) {
  for (const TokenScore& score : scores) {
    if (is_chat_) {
      Json::Array top;
      for (const auto& [token, logprob] : score.top) top.emplace_back(chat_entry(token, logprob));
      tokens_.emplace_back(chat_entry(score.token, score.logprob))
          .set("top_logprobs", std::move(top));
      continue;
    }
    Json top = Json::Object();
    // Of two tokens with one text, the likelier counts.
    const auto list = [&](TokenId token, float logprob) {
      if (const std::string text = text_of(token); top.find(text) == nullptr)
        top.set(text, double{logprob});
    };
    for (const auto& [token, logprob] : score.top) list(token, logprob);
    list(score.token, score.logprob);
    add_token(score.token, double{score.logprob}, std::move(top));
  }
}

Json Logprobs::take() {
  if (is_chat_) return Json::Object{{"content", std::exchange(tokens_, {})}};
  return Json::Object{{"tokens", std::exchange(tokens_, {})},
                      {"token_logprobs", std::exchange(logprobs_, {})},
                      {"top_logprobs", std::exchange(tops_, {})},
                      {"text_offset", std::exchange(offsets_, {})}};
}

}  // namespace shardfit::server
