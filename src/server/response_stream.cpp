#include "server/response_stream.h"

#include <algorithm>
#include <ctime>
#include <utility>

#include "base/error.h"
#include "shardfit/size.h"

namespace shardfit::server {

ResponseStream::ResponseStream(CompletionRequest request, std::shared_ptr<Reply> reply,
                               Clock::time_point arrival, const Resources& resources)
    : request_(std::move(request)),
      reply_(std::move(reply)),
      arrival_(arrival),
      resources_(resources),
      id_(new_id(request_.is_chat ? "chatcmpl-" : "cmpl-")),
      created_(std::time(nullptr)),
      choices_(request_.stream ? 0 : request_.choices()),
      reserved_(resources.stages.queued) {
  reserve_memory();
  if (request_.stream) reply_->stream("", false);
}

ResponseStream::~ResponseStream() {
  if (!is_done_) ++resources_.metrics.cancelled;
}

int64_t ResponseStream::new_token_limit(const CompletionRequest::Prompt& prompt) const {
  return std::min(request_.settings.max_new_tokens, resources_.context - std::ssize(prompt.ids));
}

// A single choice, or a streamed choice, is sent as soon as it ends. Other choices are collected
// until all have ended. Most choices end long before their token limit, so `finish` checks their
// actual size.
void ResponseStream::reserve_memory() {
  constexpr uint64_t kTypicalTokenBytes = 12;
  constexpr uint64_t kChoiceBytes = 1024;
  const GenerationSettings& settings = request_.settings;
  held_bytes_ =
      sizeof(ResponseStream) + settings.logit_bias.size() * sizeof(settings.logit_bias.front());
  for (const std::string& stop : settings.stop) held_bytes_ += stop.size();
  for (const Tool& tool : request_.tools) {
    held_bytes_ += sizeof(Tool) + tool.name.size();
    for (const auto* names : {&tool.text_parameters, &tool.nullable_parameters}) {
      for (const std::string& name : *names) held_bytes_ += sizeof(std::string) + name.size();
    }
  }
  const uint64_t logprob_bytes =
      request_.top_logprobs ? MemoryLimits::kBytesPerLogprob * (1 + *request_.top_logprobs) : 0;
  uint64_t certain = 0;
  uint64_t possible = 0;
  for (CompletionRequest::Prompt& prompt : request_.prompts) {
    prompt.ids.shrink_to_fit();
    const uint64_t id_bytes = prompt.ids.size() * sizeof(TokenId);
    held_bytes_ += sizeof(prompt) + id_bytes + prompt.echo_text.size();
    if (choices_.size() <= 1) continue;
    certain += request_.choices_per_prompt *
               (prompt.echo_text.size() + (request_.return_token_ids ? id_bytes : 0) +
                (request_.echo ? prompt.ids.size() * logprob_bytes : 0));
    possible += request_.choices_per_prompt *
                (kChoiceBytes + new_token_limit(prompt) * (kTypicalTokenBytes + logprob_bytes));
  }
  if (held_bytes_ + certain > resources_.limits.response_bytes())
    throw InputError(too_large_message());
  reserved_.resize(std::min(held_bytes_ + certain + possible, resources_.limits.response_bytes()));
}

std::string ResponseStream::too_large_message() const {
  return fmt::format(
      "the prompts and choices take more than the limit of {}; ask for fewer at once, stream them, "
      "or raise the server's --max-body-size",
      format_size(resources_.limits.response_bytes()));
}

Request ResponseStream::start_next() {
  constexpr uint64_t kPausedBytesPerToken = 12;
  const int64_t copy = started_ % request_.choices_per_prompt;
  const CompletionRequest::Prompt& prompt =
      request_.prompts[started_ / request_.choices_per_prompt];
  const auto choice =
      std::make_shared<Choice>(Choice{started_++,
                                      ToolCallParser(request_.tools),
                                      {resources_.tokenizer, request_.is_chat},
                                      prompt.echo_text,
                                      MemoryCounter::Reservation(resources_.stages.unsent)});
  const bool scores_prompt = request_.echo && request_.top_logprobs;
  if (scores_prompt) choice->logprobs.add_unscored(prompt.ids.front());
  const auto self = shared_from_this();
  Request request{
      .prompt = prompt.ids,
      .settings = request_.settings,
      .on_text = [self, choice](
                     std::string_view text) { self->add_text(*choice, choice->parser.push(text)); },
      .on_done = [self, choice](const Generation& done) { self->finish(*choice, done); },
      .continues_prompt = !request_.is_chat,
      .top_logprobs = request_.top_logprobs,
      .scores_prompt = scores_prompt,
      .on_scores =
          [self, choice](std::span<const TokenScore> scores) {
            // Chat logprobs cover only the content, so they omit the EOS token.
            if (self->request_.is_chat &&
                std::ranges::count(self->request_.settings.eos, scores.front().token) > 0)
              return;
            choice->logprobs.add(scores);
          },
      .on_start =
          [self, copy, length = std::ssize(prompt.ids)](int64_t cached) {
            self->resources_.metrics.prompt_tokens += length;
            self->resources_.metrics.cached_tokens += cached;
            if (copy == 0) self->cached_tokens_ += cached;
          },
      .is_cancelled = [self] { return !self->is_wanted(); },
      .is_paused =
          [self, choice, tokens = prompt.ids.size() + new_token_limit(prompt)] {
            const bool is_paused = self->is_backed_up();
            choice->paused.resize(is_paused ? tokens * kPausedBytesPerToken : 0);
            return is_paused;
          },
      .on_error = [self](const Error& error) { self->fail(500, error.what()); }};
  // Otherwise all choices would be equal.
  if (request.settings.seed) *request.settings.seed += copy;
  return request;
}

void ResponseStream::add_text(Choice& choice, std::string_view text) {
  if (!std::exchange(has_output_, true)) resources_.metrics.time_first_token(arrival_);
  choice.text += text;
  if (request_.stream && !text.empty() && is_wanted())
    reply_->stream(event(take(choice, nullptr)), false);
}

void ResponseStream::finish(Choice& choice, const Generation& generation) {
  add_text(choice, choice.parser.finish());
  generated_tokens_ += std::ssize(generation.token_ids);
  resources_.metrics.generated_tokens += std::ssize(generation.token_ids);
  if (generation.speculation) {
    resources_.metrics.drafted_tokens += generation.speculation->drafted;
    resources_.metrics.accepted_tokens += generation.speculation->accepted;
  }
  if (!is_wanted()) return;
  LazyText whole = take(choice, &generation);
  if (choices_.size() > 1) held_bytes_ += whole.bytes();
  if (held_bytes_ > resources_.limits.response_bytes()) return fail(400, too_large_message());
  is_done_ = ++finished_ == request_.choices();
  if (is_done_) resources_.metrics.time_request(arrival_);
  if (request_.stream) {
    LazyText events = event(std::move(whole));
    if (is_done_ && request_.include_usage) events.add(event({}, usage()));
    if (is_done_) events.add("data: [DONE]\n\n");
    return reply_->stream(std::move(events), is_done_);
  }
  choices_[choice.index] = std::move(whole);
  reserved_.resize(std::max(reserved_.bytes(), held_bytes_));
  if (!is_done_) return;
  LazyText all;
  for (LazyText& next : choices_) all.add(all.empty() ? "" : ",").add(std::move(next));
  reply_->send({200, envelope(std::move(all), usage())});
}

void ResponseStream::fail(int status, std::string_view message) {
  if (std::exchange(is_done_, true)) return;
  if (!request_.stream) return reply_->send(error_response(status, message));
  reply_->stream("data: " + error_json(status, message).dump() + "\n\ndata: [DONE]\n\n", true);
}

LazyText ResponseStream::take(Choice& choice, const Generation* end) const {
  Json::Array calls;
  for (const ToolCall& call : choice.parser.calls()) {
    if (end != nullptr && (calls.empty() || !request_.single_tool_call))
      calls.push_back(call_json(call, std::ssize(calls)));
  }
  const Json reason = end == nullptr                               ? Json()
                      : end->finish_reason == FinishReason::length ? "length"
                      : calls.empty()                              ? "stop"
                                                                   : "tool_calls";
  std::string text = std::exchange(choice.text, "");
  Json fields = Json::Object{{"index", choice.index}};
  if (request_.is_chat) {
    Json message = Json::Object();
    if (!std::exchange(choice.has_begun, true)) message.set("role", "assistant");
    message.set("content", text.empty() && !calls.empty() ? Json() : Json(std::move(text)));
    if (!calls.empty()) message.set("tool_calls", std::move(calls));
    fields.set(request_.stream ? "delta" : "message", std::move(message));
  } else {
    fields.set("text", std::move(text));
  }
  fields.set("finish_reason", reason);
  LazyText json = unclosed_object(fields);
  json.add(R"(,"logprobs":)").add(request_.top_logprobs ? choice.logprobs.take() : "null");
  if (end != nullptr && request_.return_token_ids) {
    json.add(R"(,"token_ids":)").add(ids_json(end->token_ids));
    json.add(R"(,"prompt_token_ids":)").add(ids_json(end->prompt_token_ids));
  }
  json.add("}");
  return json;
}

LazyText ResponseStream::event(LazyText choice, Json usage) const {
  LazyText text("data: ");
  text.add(envelope(std::move(choice), std::move(usage))).add("\n\n");
  return text;
}

LazyText ResponseStream::envelope(LazyText choices, Json usage) const {
  const char* kind = !request_.is_chat ? "text_completion"
                     : request_.stream ? "chat.completion.chunk"
                                       : "chat.completion";
  Json all = Json::Object{
      {"id", id_}, {"object", kind}, {"created", created_}, {"model", resources_.model_name}};
  if (!usage.is_null() || request_.include_usage) all.set("usage", std::move(usage));
  LazyText text = unclosed_object(all);
  text.add(R"(,"choices":[)").add(std::move(choices)).add("]}");
  return text;
}

Json ResponseStream::usage() const {
  int64_t prompt_tokens = 0;
  for (const CompletionRequest::Prompt& prompt : request_.prompts)
    prompt_tokens += std::ssize(prompt.ids);
  return Json::Object{{"prompt_tokens", prompt_tokens},
                      {"completion_tokens", generated_tokens_},
                      {"total_tokens", prompt_tokens + generated_tokens_},
                      {"prompt_tokens_details", Json::Object{{"cached_tokens", cached_tokens_}}}};
}

}  // namespace shardfit::server
