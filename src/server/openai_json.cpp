#include "server/openai_json.h"

#include <algorithm>
#include <memory>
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

LazyText unclosed_object(const Json& object) {
  std::string text = object.dump();
  text.pop_back();
  return text;
}

LazyText ids_json(std::vector<TokenId> ids) {
  ids.shrink_to_fit();
  const size_t count = ids.size();
  return LazyText::array(
      count, [ids = std::move(ids)](size_t i) { return std::to_string(ids[i]); },
      count * sizeof(TokenId));
}

/// Logprobs with one row for each token. The unscored token, if any, is the first row.
struct Logprobs::Table {
  using Score = std::pair<TokenId, float>;

  size_t rows() const { return (unscored ? 1 : 0) + scores.size() / width; }
  /// The row of the unscored token is empty.
  std::span<const Score> row(size_t i) const {
    if (unscored && i-- == 0) return {};
    return std::span(scores).subspan(i * width, width);
  }
  TokenId token(size_t i) const { return unscored && i == 0 ? *unscored : row(i).front().first; }

  std::string bytes_of(TokenId id) const {
    return tokenizer != nullptr ? tokenizer->bytes_of(id) : fmt::format("token_id:{}", id);
  }
  std::string text_of(TokenId id) const {
    const std::string bytes = bytes_of(id);
    return is_utf8(bytes) ? bytes : "bytes:" + printable(bytes);
  }
  int64_t characters(size_t i) const {
    return std::ranges::count_if(bytes_of(token(i)),
                                 [](char byte) { return (byte & 0xc0) != 0x80; });
  }

  Json chat_score(const Score& score) const {
    Json::Array bytes;
    for (const char byte : bytes_of(score.first)) bytes.emplace_back(static_cast<uint8_t>(byte));
    return Json::Object{{"token", text_of(score.first)},
                        {"logprob", double{score.second}},
                        {"bytes", std::move(bytes)}};
  }
  Json chat_entry(size_t i) const {
    Json::Array top;
    for (const Score& score : row(i).subspan(1)) top.push_back(chat_score(score));
    Json entry = chat_score(row(i).front());
    entry.set("top_logprobs", std::move(top));
    return entry;
  }

  Json token_text(size_t i) const { return text_of(token(i)); }
  Json logprob(size_t i) const { return row(i).empty() ? Json() : double{row(i).front().second}; }
  Json top_logprobs(size_t i) const {
    if (row(i).empty()) return {};
    Json top = Json::Object();
    // If two tokens have the same text, the more likely token is listed.
    const auto list = [&](const Score& score) {
      if (const std::string key = text_of(score.first); top.find(key) == nullptr)
        top.set(key, double{score.second});
    };
    std::ranges::for_each(row(i).subspan(1), list);
    list(row(i).front());
    return top;
  }

  const text::Tokenizer* tokenizer;
  std::optional<TokenId> unscored;
  std::vector<Score> scores;
  size_t width;
};

void Logprobs::add(std::span<const TokenScore> scores) {
  for (const TokenScore& score : scores) {
    width_ = 1 + score.top.size();
    scores_.emplace_back(score.token, score.logprob);
    scores_.insert(scores_.end(), score.top.begin(), score.top.end());
  }
}

LazyText Logprobs::take() {
  scores_.shrink_to_fit();
  const auto table = std::make_shared<const Table>(
      Table{tokenizer_, std::exchange(unscored_, {}), std::exchange(scores_, {}), width_});
  // The table's memory is charged to the last column that reads it.
  const uint64_t held = table->scores.size() * sizeof(Table::Score);
  const auto column = [&](Json (Table::*cell)(size_t) const, uint64_t bytes) {
    return LazyText::array(
        table->rows(), [table, cell](size_t i) { return ((*table).*cell)(i).dump(); }, bytes);
  };
  LazyText json(is_chat_ ? R"({"content":)" : R"({"tokens":)");
  if (is_chat_) return std::move(json.add(column(&Table::chat_entry, held)).add("}"));

  const auto offset = [table, next = characters_](size_t i) mutable {
    return std::to_string(std::exchange(next, next + table->characters(i)));
  };
  for (size_t i = 0; i < table->rows(); ++i) characters_ += table->characters(i);
  json.add(column(&Table::token_text, 0));
  json.add(R"(,"token_logprobs":)").add(column(&Table::logprob, 0));
  json.add(R"(,"top_logprobs":)").add(column(&Table::top_logprobs, 0));
  json.add(R"(,"text_offset":)").add(LazyText::array(table->rows(), offset, held)).add("}");
  return json;
}

}  // namespace shardfit::server
