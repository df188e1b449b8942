#include "server/answer.h"

#include <algorithm>
#include <ctime>
#include <utility>

#include "base/strings.h"

namespace shardfit::server {

Answer::Answer(Order order, std::shared_ptr<Reply> reply, Clock::time_point arrival,
               const Setting& setting)
    : order_(std::move(order)),
      reply_(std::move(reply)),
      arrival_(arrival),
      setting_(setting),
      id_(new_id(order_.is_chat ? "chatcmpl-" : "cmpl-")),
      created_(std::time(nullptr)),
      choices_(order_.choices()) {
  if (order_.streams) reply_->stream("", false);
}

Answer::~Answer() {
  if (!is_over_) ++setting_.metrics.cancelled;
}

Request Answer::start_next() {
  const int64_t copy = started_ % order_.copies;
  const Order::Prompt& prompt = order_.prompts[started_ / order_.copies];
  const auto choice = std::make_shared<Choice>(Choice{
      started_++, ToolCallParser(order_.tools), {setting_.tokenizer, order_.is_chat}, prompt.echo});
  const bool scores_prompt = order_.echoes && order_.top_logprobs;
  if (scores_prompt) choice->logprobs.add_unscored(prompt.ids.front());
  const auto self = shared_from_this();
  Request request{
      .prompt = prompt.ids,
      .settings = order_.settings,
      .on_text = [self, choice](
                     std::string_view text) { self->add_text(*choice, choice->parser.push(text)); },
      .on_done = [self, choice](const Generation& done) { self->finish(*choice, done); },
      .continues_prompt = !order_.is_chat,
      .top_logprobs = order_.top_logprobs,
      .scores_prompt = scores_prompt,
      .on_scores =
          [self, choice](std::span<const TokenScore> scores) {
            // A chat's logprobs are those of its content.
            if (self->order_.is_chat &&
                std::ranges::count(self->order_.settings.eos, scores.front().token) > 0)
              return;
            choice->logprobs.add(scores);
          },
      .on_start =
          [self, copy, length = std::ssize(prompt.ids)](int64_t cached) {
            self->setting_.metrics.prompt_tokens += length;
            self->setting_.metrics.cached_tokens += cached;
            if (copy == 0) self->cached_tokens_ += cached;
          },
      .is_cancelled = [self] { return !self->is_wanted(); },
      .on_error = [self](const Error& error) { self->fail(500, error.what()); }};
  if (request.settings.seed) *request.settings.seed += copy;  // Or the copies would be alike.
  return request;
}

void Answer::add_text(Choice& choice, std::string_view text) {
  if (!std::exchange(has_output_, true)) setting_.metrics.time_first_token(arrival_);
  choice.text += text;
  if (order_.streams && !text.empty() && is_wanted())
    reply_->stream(event({take(choice, nullptr)}), false);
}

void Answer::finish(Choice& choice, const Generation& generation) {
  add_text(choice, choice.parser.finish());
  generated_tokens_ += std::ssize(generation.token_ids);
  setting_.metrics.generated_tokens += std::ssize(generation.token_ids);
  if (!is_wanted()) return;
  is_over_ = ++finished_ == order_.choices();
  if (is_over_) setting_.metrics.time_request(arrival_);
  if (!order_.streams) {
    choices_[choice.index] = take(choice, &generation);
    if (is_over_) reply_->send({200, envelope(std::exchange(choices_, {}), usage())});
    return;
  }
  std::string events = event({take(choice, &generation)});
  if (is_over_ && order_.streams_usage) events += event({}, usage());
  reply_->stream(is_over_ ? events + "data: [DONE]\n\n" : events, is_over_);
}

void Answer::fail(int status, std::string_view message) {
  if (std::exchange(is_over_, true)) return;
  if (!order_.streams) return reply_->send(error_response(status, message));
  reply_->stream("data: " + error_json(status, message).dump() + "\n\ndata: [DONE]\n\n", true);
}

std::string Answer::take(Choice& choice, const Generation* end) const {
  Json::Array calls;
  for (const ToolCall& call : choice.parser.calls()) {
    if (end != nullptr && (calls.empty() || !order_.calls_one_tool))
      calls.push_back(call_json(call, std::ssize(calls)));
  }
  const Json reason = end == nullptr                               ? Json()
                      : end->finish_reason == FinishReason::length ? "length"
                      : calls.empty()                              ? "stop"
                                                                   : "tool_calls";
  std::string text = std::exchange(choice.text, "");
  Json fields = Json::Object{{"index", choice.index}};
  if (order_.is_chat) {
    Json message = Json::Object();
    if (!std::exchange(choice.has_begun, true)) message.set("role", "assistant");
    message.set("content", text.empty() && !calls.empty() ? Json() : Json(std::move(text)));
    if (!calls.empty()) message.set("tool_calls", std::move(calls));
    fields.set(order_.streams ? "delta" : "message", std::move(message));
  } else {
    fields.set("text", std::move(text));
  }
  fields.set("logprobs", order_.top_logprobs ? choice.logprobs.take() : Json());
  fields.set("finish_reason", reason);
  if (end != nullptr && order_.returns_token_ids) {
    fields.set("token_ids", Json::array_of(end->token_ids));
    fields.set("prompt_token_ids", Json::array_of(end->prompt_token_ids));
  }
  return fields.dump();
}

std::string Answer::event(const std::vector<std::string>& choices, Json usage) const {
  return "data: " + envelope(choices, std::move(usage)) + "\n\n";
}

std::string Answer::envelope(const std::vector<std::string>& choices, Json usage) const {
  const char* kind = !order_.is_chat  ? "text_completion"
                     : order_.streams ? "chat.completion.chunk"
                                      : "chat.completion";
  Json all =
      Json::Object{{"id", id_}, {"object", kind}, {"created", created_}, {"model", setting_.model}};
  if (!usage.is_null() || order_.streams_usage) all.set("usage", std::move(usage));
  std::string text = all.dump();
  text.pop_back();
  return text.append(R"(,"choices":[)").append(join(choices, ",")).append("]}");
}

Json Answer::usage() const {
  int64_t prompt_tokens = 0;
  for (const Order::Prompt& prompt : order_.prompts) prompt_tokens += std::ssize(prompt.ids);
  return Json::Object{{"prompt_tokens", prompt_tokens},
                      {"completion_tokens", generated_tokens_},
                      {"total_tokens", prompt_tokens + generated_tokens_},
                      {"prompt_tokens_details", Json::Object{{"cached_tokens", cached_tokens_}}}};
}

}  // namespace shardfit::server
