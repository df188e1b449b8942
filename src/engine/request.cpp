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
      length_(std::ssize(request_.prompt)),
      prefill_(length_),
      random_(request_.settings.seed ? *request_.settings.seed : std::random_device()()),
      stops_(request_.settings.stop) {
  const int64_t prompt = std::ssize(request_.prompt);
  end_ = prompt + std::min(request_.settings.max_new_tokens, supervisor.plan().context - prompt);
  tokens_.reserve(end_);
  tokens_ = request_.prompt;
  sampled_.reserve(uniforms_.size());
  for (double& uniform : uniforms_) uniform = draw_uniform(random_);
  if (const auto& planned = supervisor.plan().speculation) speculation_ = {planned->method};
  if (tokenizer != nullptr) decoder_.emplace(*tokenizer, text::SpecialTokens::without);
  if (decoder_ && request_.continues_prompt) decoder_->continue_text();
  if (prompt == end_ && !request_.scores_prompt) finish(FinishReason::length);
}

int64_t RunningRequest::first_wanted() const {
  return request_.scores_prompt ? std::ssize(prompt_scores_) : length_ - 1;
}

void RunningRequest::start(SlotId claimed, int64_t cached) {
  slot = claimed;
  uncached_at_start_ = length_ - cached;
  mtp = {};
  if (request_.on_start) std::exchange(request_.on_start, nullptr)(cached);
}

void RunningRequest::begin_step() {
  cut_drafts(length_);
  sampled_.clear();
  draft_limit_ = 0;
  has_policy_step_ = false;
}

void RunningRequest::begin_drafting(int64_t limit, const DraftCosts& costs, bool is_fixed) {
  draft_limit_ = std::min(limit, end_ - length_ - 1);
  policy_.begin(draft_limit_, costs, is_fixed);
  has_policy_step_ = true;
}

TokenId RunningRequest::sample_draft(std::span<float> scores, Sampler& sampler) const {
  if (request_.settings.adjusts_logits()) adjust_logits(scores, tokens_);
  return sampler.sample(scores, request_.settings.sampling, tokens_,
                        uniforms_[uniform_index(std::ssize(tokens_) - 1)]);
}

void RunningRequest::offer_draft(const Proposal& proposal) {
  // Nothing follows an EOS, and the model samples it without a draft.
  if (std::ranges::count(request_.settings.eos, proposal.token) > 0) return stop_drafting();
  if (policy_.keeps(proposal)) tokens_.push_back(proposal.token);
}

void RunningRequest::cut_drafts(int64_t end) {
  tokens_.resize(std::clamp(end, length_, std::ssize(tokens_)));
}

void RunningRequest::adjust_logits(std::span<float> logits,
                                   std::span<const TokenId> history) const {
  const GenerationSettings& settings = request_.settings;
  for (const auto& [token, bias] : settings.logit_bias) logits[token] += bias;
  for (const TokenId token : settings.suppressed) {
    if (token >= 0 && token < std::ssize(logits))
      logits[token] = -std::numeric_limits<float>::infinity();
  }
  std::map<TokenId, float> counts;
  for (const TokenId token : history.subspan(request_.prompt.size())) ++counts[token];
  for (const auto& [token, count] : counts) {
    logits[token] -= settings.presence_penalty + count * settings.frequency_penalty;
  }
}

bool RunningRequest::read_logits(const Engine& engine, int64_t output, int64_t position,
                                 Sampler& sampler) {
  const GenerationSettings& settings = request_.settings;
  const std::span<const TokenId> history = with_drafts().first(position + 1);
  const auto logits = [&] { return engine.logits(output, history); };
  if (position + 1 < length_) {
    prompt_scores_.push_back(
        sampler.score(logits(), tokens_[position + 1], request_.top_logprobs.value()));
    return true;
  }
  if (position + 1 == end_) return false;
  const double uniform = uniforms_[uniform_index(position)];
  TokenId token = 0;
  if (settings.adjusts_logits()) {
    const std::span<float> values = logits().values;
    adjust_logits(values, history);
    token = sampler.sample(values, settings.sampling, history, uniform);
  } else if (request_.top_logprobs) {  // Sampling on the device would overwrite the logits.
    token = sampler.sample(logits().values, settings.sampling, history, uniform);
  } else {
    token = sampler.sample(engine, output, settings.sampling, history, uniform);
  }
  sampled_.push_back(request_.top_logprobs ? sampler.score(logits(), token, *request_.top_logprobs)
                                           : TokenScore{token});
  return position + 1 < std::ssize(tokens_) && tokens_[position + 1] == token;
}

void RunningRequest::advance() {
  if (std::exchange(request_.scores_prompt, false))
    request_.on_scores(std::exchange(prompt_scores_, {}));
  if (length_ == end_) return finish(FinishReason::length);
  if (speculation_ && has_policy_step_) {
    speculation_->drafted += drafts();
    policy_.learn(drafts(), std::ssize(sampled_) - 1, sampled_.back().token);
  }
  cut_drafts(length_);
  for (const TokenScore& sampled : sampled_) {
    if (speculation_ && &sampled != &sampled_.back()) ++speculation_->accepted;
    if (!append(sampled)) return;
  }
}

bool RunningRequest::append(const TokenScore& sampled) {
  uniforms_[uniform_index(length_ - 1)] = draw_uniform(random_);
  tokens_.push_back(sampled.token);
  Runner& runner = supervisor_.runner();
  const bool recomputes = runner.model().config.recomputes_cache_at(++length_);
  if (recomputes) {
    runner.kv_pool().free(slot);
    prefill_ = length_;
  }
  if (request_.top_logprobs) request_.on_scores({&sampled, 1});
  if (std::ranges::count(request_.settings.eos, sampled.token) > 0) {
    finish(FinishReason::stop);
    return false;
  }
  if (decoder_) emit_text(stops_.push(decoder_->push(sampled.token)));
  if (stops_.stopped() || length_ == end_) finish(FinishReason::length);
  return !done_ && !recomputes;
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
                    supervisor_.recoveries(), speculation_});
}

}  // namespace shardfit
