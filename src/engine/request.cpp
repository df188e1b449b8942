#include "engine/request.h"

#include <algorithm>
#include <limits>
#include <map>
#include <utility>

namespace shardfit {

RunningRequest::RunningRequest(Request request, Supervisor& supervisor,
                               const text::Tokenizer* tokenizer)
    : request_(std::move(request)),
      supervisor_(supervisor),
      prefill_(std::ssize(request_.prompt)),
      random_(request_.settings.seed ? *request_.settings.seed : std::random_device()()),
      uniform_(draw_uniform(random_)),
      stops_(request_.settings.stop) {
  const int64_t prompt = std::ssize(request_.prompt);
  end_ = prompt + std::min(request_.settings.max_new_tokens, supervisor.plan().context - prompt);
  tokens_.reserve(end_);
  tokens_ = request_.prompt;
  if (tokenizer != nullptr) decoder_.emplace(*tokenizer, text::SpecialTokens::without);
  if (decoder_ && request_.continues_prompt) decoder_->continue_text();
  if (prompt == end_ && !request_.scores_prompt) finish(FinishReason::length);
}

int64_t RunningRequest::first_wanted() const {
  return request_.scores_prompt ? std::ssize(prompt_scores_) : std::ssize(tokens_) - 1;
}

void RunningRequest::start(SlotId claimed, int64_t cached) {
  slot = claimed;
  if (request_.on_start) std::exchange(request_.on_start, nullptr)(cached);
}

void RunningRequest::adjust_logits(std::span<float> logits) const {
  const GenerationSettings& settings = request_.settings;
  for (const auto& [token, bias] : settings.logit_bias) logits[token] += bias;
  for (const TokenId token : settings.suppressed) {
    if (token >= 0 && token < std::ssize(logits))
      logits[token] = -std::numeric_limits<float>::infinity();
  }
  std::map<TokenId, float> counts;
  for (const TokenId token : tokens().subspan(request_.prompt.size())) ++counts[token];
  for (const auto& [token, count] : counts) {
    logits[token] -= settings.presence_penalty + count * settings.frequency_penalty;
  }
}

void RunningRequest::read_logits(const Engine& engine, int64_t output, int64_t position,
                                 Sampler& sampler) {
  const GenerationSettings& settings = request_.settings;
  const auto logits = [&] { return engine.logits(output, tokens().first(position + 1)); };
  if (position + 1 < std::ssize(tokens_)) {
    prompt_scores_.push_back(
        sampler.score(logits(), tokens_[position + 1], request_.top_logprobs.value()));
    return;
  }
  if (position + 1 == end_) return;
  if (settings.adjusts_logits()) {
    const std::span<float> values = logits().values;
    adjust_logits(values);
    sampled_.token = sampler.sample(values, settings.sampling, tokens_, uniform_);
  } else if (request_.top_logprobs) {  // Sampling on the device would overwrite the logits.
    sampled_.token = sampler.sample(logits().values, settings.sampling, tokens_, uniform_);
  } else {
    sampled_.token = sampler.sample(engine, output, settings.sampling, tokens_, uniform_);
  }
  if (request_.top_logprobs)
    sampled_ = sampler.score(logits(), sampled_.token, *request_.top_logprobs);
}

void RunningRequest::advance() {
  if (std::exchange(request_.scores_prompt, false))
    request_.on_scores(std::exchange(prompt_scores_, {}));
  if (std::ssize(tokens_) == end_) return finish(FinishReason::length);
  const TokenId token = sampled_.token;
  tokens_.push_back(token);
  uniform_ = draw_uniform(random_);
  Runner& runner = supervisor_.runner();
  if (runner.model().config.recomputes_cache_at(std::ssize(tokens_))) {
    runner.kv_slots().truncate(slot, 0);
    prefill_ = std::ssize(tokens_);
  }
  if (request_.top_logprobs) request_.on_scores({&sampled_, 1});
  if (std::ranges::count(request_.settings.eos, token) > 0) return finish(FinishReason::stop);
  if (decoder_) emit_text(stops_.push(decoder_->push(token)));
  if (stops_.stopped() || std::ssize(tokens_) == end_) finish(FinishReason::length);
}

void RunningRequest::emit_text(const std::string& text) {
  text_ += text;
  if (!text.empty() && request_.on_text) request_.on_text(text);
}

void RunningRequest::finish(FinishReason unless_stopped) {
  if (decoder_) emit_text(stops_.push(decoder_->finish()));
  emit_text(stops_.finish());
  done_ = true;
  std::vector<TokenId> answer(tokens_.begin() + std::ssize(request_.prompt), tokens_.end());
  request_.on_done({std::move(text_), std::move(answer), std::move(request_.prompt),
                    stops_.stopped() ? FinishReason::stop : unless_stopped,
                    supervisor_.recoveries()});
}

}  // namespace shardfit
