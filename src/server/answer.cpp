#include "server/answer.h"

#include <algorithm>
#include <ctime>
#include <utility>

#include "base/error.h"
#include "shardfit/size.h"

namespace shardfit::server {

Answer::Answer(Order order, std::shared_ptr<Reply> reply, Clock::time_point arrival,
               const Setting& setting)
    : order_(std::move(order)),
      reply_(std::move(reply)),
      arrival_(arrival),
      setting_(setting),
      id_(new_id(order_.is_chat ? "chatcmpl-" : "cmpl-")),
      created_(std::time(nullptr)),
      choices_(order_.streams ? 0 : order_.choices()),
      reserved_(setting.stages.queued) {
  reserve_memory();
  if (order_.streams) reply_->stream("", false);
}

Answer::~Answer() {
  if (!is_over_) ++setting_.metrics.cancelled;
}

int64_t Answer::most_new_tokens(const Order::Prompt& prompt) const {
  return std::min(order_.settings.max_new_tokens, setting_.context - std::ssize(prompt.ids));
}

// A single choice, or a streamed choice, is sent as soon as it ends. Other choices are collected
// until all have ended. Most choices end long before their token limit, so `finish` checks their
// actual size.
void Answer::reserve_memory() {
  constexpr uint64_t kUsualTokenBytes = 12;
  constexpr uint64_t kChoiceBytes = 1024;
  const GenerationSettings& settings = order_.settings;
  held_bytes_ = sizeof(Answer) + settings.logit_bias.size() * sizeof(settings.logit_bias.front());
  for (const std::string& stop : settings.stop) held_bytes_ += stop.size();
  for (const Tool& tool : order_.tools) {
    held_bytes_ += sizeof(Tool) + tool.name.size();
    for (const std::string& name : tool.text_parameters)
      held_bytes_ += sizeof(std::string) + name.size();
  }
  const uint64_t logprob_bytes = order_.top_logprobs ? 8 * (1 + *order_.top_logprobs) : 0;
  uint64_t certain = 0;
  uint64_t possible = 0;
  for (Order::Prompt& prompt : order_.prompts) {
    prompt.ids.shrink_to_fit();
    const uint64_t id_bytes = prompt.ids.size() * sizeof(TokenId);
    held_bytes_ += sizeof(prompt) + id_bytes + prompt.echo.size();
    if (choices_.size() <= 1) continue;
    certain += order_.copies * (prompt.echo.size() + (order_.returns_token_ids ? id_bytes : 0) +
                                (order_.echoes ? prompt.ids.size() * logprob_bytes : 0));
    possible += order_.copies *
                (kChoiceBytes + most_new_tokens(prompt) * (kUsualTokenBytes + logprob_bytes));
  }
  if (held_bytes_ + certain > setting_.limits.answer_bytes()) throw InputError(too_large());
  reserved_.resize(std::min(held_bytes_ + certain + possible, setting_.limits.answer_bytes()));
}

std::string Answer::too_large() const {
  return fmt::format(
      "the prompts and choices take more than the limit of {}; ask for fewer at once, stream them, "
      "or raise the server's --max-body-size",
      format_size(setting_.limits.answer_bytes()));
}

Request Answer::start_next() {
  constexpr uint64_t kPausedBytesPerToken = 12;
  const int64_t copy = started_ % order_.copies;
  const Order::Prompt& prompt = order_.prompts[started_ / order_.copies];
  const auto choice = std::make_shared<Choice>(Choice{started_++,
                                                      ToolCallParser(order_.tools),
                                                      {setting_.tokenizer, order_.is_chat},
                                                      prompt.echo,
                                                      MemoryPool::Share(setting_.stages.unsent)});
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
            // Chat logprobs cover only the content, so they omit the EOS token.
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
      .is_paused =
          [self, choice, tokens = prompt.ids.size() + most_new_tokens(prompt)] {
            const bool is_paused = self->is_backed_up();
            choice->paused.resize(is_paused ? tokens * kPausedBytesPerToken : 0);
            return is_paused;
          },
      .on_error = [self](const Error& error) { self->fail(500, error.what()); }};
  // Otherwise all choices would be equal.
  if (request.settings.seed) *request.settings.seed += copy;
  return request;
}

void Answer::add_text(Choice& choice, std::string_view text) {
  if (!std::exchange(has_output_, true)) setting_.metrics.time_first_token(arrival_);
  choice.text += text;
  if (order_.streams && !text.empty() && is_wanted())
    reply_->stream(event(take(choice, nullptr)), false);
}

void Answer::finish(Choice& choice, const Generation& generation) {
  add_text(choice, choice.parser.finish());
  generated_tokens_ += std::ssize(generation.token_ids);
  setting_.metrics.generated_tokens += std::ssize(generation.token_ids);
  if (!is_wanted()) return;
  LazyText whole = take(choice, &generation);
  if (choices_.size() > 1) held_bytes_ += whole.bytes();
  if (held_bytes_ > setting_.limits.answer_bytes()) return fail(400, too_large());
  is_over_ = ++finished_ == order_.choices();
  if (is_over_) setting_.metrics.time_request(arrival_);
  if (order_.streams) {
    LazyText events = event(std::move(whole));
    if (is_over_ && order_.streams_usage) events.add(event({}, usage()));
    if (is_over_) events.add("data: [DONE]\n\n");
    return reply_->stream(std::move(events), is_over_);
  }
  choices_[choice.index] = std::move(whole);
  reserved_.resize(std::max(reserved_.bytes(), held_bytes_));
  if (!is_over_) return;
  LazyText all;
  for (LazyText& next : choices_) all.add(all.empty() ? "" : ",").add(std::move(next));
  reply_->send({200, envelope(std::move(all), usage())});
}

void Answer::fail(int status, std::string_view message) {
  if (std::exchange(is_over_, true)) return;
  if (!order_.streams) return reply_->send(error_response(status, message));
  reply_->stream("data: " + error_json(status, message).dump() + "\n\ndata: [DONE]\n\n", true);
}

LazyText Answer::take(Choice& choice, const Generation* end) const {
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
  fields.set("finish_reason", reason);
  LazyText json = unclosed(fields);
  json.add(R"(,"logprobs":)").add(order_.top_logprobs ? choice.logprobs.take() : "null");
  if (end != nullptr && order_.returns_token_ids) {
    json.add(R"(,"token_ids":)").add(ids_json(end->token_ids));
    json.add(R"(,"prompt_token_ids":)").add(ids_json(end->prompt_token_ids));
  }
  json.add("}");
  return json;
}

LazyText Answer::event(LazyText choice, Json usage) const {
  LazyText text("data: ");
  text.add(envelope(std::move(choice), std::move(usage))).add("\n\n");
  return text;
}

LazyText Answer::envelope(LazyText choices, Json usage) const {
  const char* kind = !order_.is_chat  ? "text_completion"
                     : order_.streams ? "chat.completion.chunk"
                                      : "chat.completion";
  Json all =
      Json::Object{{"id", id_}, {"object", kind}, {"created", created_}, {"model", setting_.model}};
  if (!usage.is_null() || order_.streams_usage) all.set("usage", std::move(usage));
  LazyText text = unclosed(all);
  text.add(R"(,"choices":[)").add(std::move(choices)).add("]}");
  return text;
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
