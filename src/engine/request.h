// A generation request, and its state while the scheduler runs it.
#pragma once

#include <functional>
#include <optional>
#include <random>
#include <string_view>
#include <vector>

#include "engine/draft_policy.h"
#include "engine/generation_settings.h"
#include "engine/stop_strings.h"
#include "text/tokenizer.h"

namespace shardfit {

struct Request {
  std::vector<TokenId> prompt;
  GenerationSettings settings;
  /// Receives the text as it is generated. Each piece is valid UTF-8, and the pieces add up to the
  /// result's text.
  std::function<void(std::string_view)> on_text;
  std::function<void(Generation)> on_done;

  /// If true, the output is detokenized as a continuation of the prompt's text.
  bool continues_prompt = false;
  /// If set, each new token gets its logprob, and the logprobs of this many top alternatives.
  std::optional<int64_t> top_logprobs;
  bool scores_prompt = false;  ///< Every prompt token except the first gets logprobs too.
  /// Receives each token's logprobs before `on_text` receives its text. The prompt's logprobs come
  /// in one call.
  std::function<void(std::span<const TokenScore>)> on_scores;
  /// Called once, with the number of prompt tokens that were found in the prefix cache.
  std::function<void(int64_t)> on_start;
  /// If this returns true, the request ends with no further callback.
  std::function<bool()> is_cancelled;
  /// While this returns true, the request generates nothing, and another request may take its place
  /// in the batch.
  std::function<bool()> is_paused;
  /// Called if the model itself gives NaN or infinite logits. If unset, `Scheduler::step` throws.
  std::function<void(const Error&)> on_error;
};

/// How far an MTP head has followed a request, since the request last took a slot.
struct MtpProgress {
  Range unread;           ///< The positions whose hidden states the head has yet to read.
  int64_t first_row = 0;  ///< Where the drafter keeps those states.
  int64_t end = 0;        ///< The position after the last state that the head has read.
  int64_t entries = 0;    ///< The length of the head's KV cache at that point.
};

class RunningRequest {
 public:
  static constexpr SlotId kNoSlot = -1;

  RunningRequest(Request request, Supervisor& supervisor, const text::Tokenizer* tokenizer);

  const Request& request() const { return request_; }
  /// Returns the prompt and the answer so far.
  std::span<const TokenId> tokens() const { return with_drafts().first(length_); }
  /// Returns `tokens`, followed by the drafts of the current step.
  std::span<const TokenId> with_drafts() const { return tokens_; }
  int64_t drafts() const { return std::ssize(tokens_) - length_; }
  bool is_decoding() const { return length_ > std::ssize(request_.prompt); }
  bool done() const { return done_; }
  /// Returns the first position whose logits are needed. All later positions need them too.
  int64_t first_wanted() const;
  /// Returns the length that the sequence had when this position first ran. Some RoPE scalings
  /// depend on that length, so recomputing the KV cache must use it again.
  int64_t known_length(int64_t position) const { return std::max(prefill_, position + 1); }

  void start(SlotId claimed, int64_t cached);
  /// Returns how many tokens were left to prefill at the latest `start`.
  int64_t uncached_at_start() const { return uncached_at_start_; }
  /// Forgets the drafts and samples of an earlier step, which a fault may have interrupted.
  void begin_step();

  /// Allows up to `limit` drafts in this step, or fewer near the end of the answer.
  void begin_drafting(int64_t limit, const DraftCosts& costs, bool is_fixed);
  int64_t draft_limit() const { return draft_limit_; }
  bool wants_draft() const { return drafts() < draft_limit_ && policy_.wants_more(); }
  /// Samples from a drafter's scores, with the random number that the model will use there.
  TokenId sample_draft(std::span<float> scores, Sampler& sampler) const;
  void offer_draft(const Proposal& proposal);
  void stop_drafting() { draft_limit_ = 0; }
  /// Drops the drafts from position `end` on.
  void cut_drafts(int64_t end);

  /// Scores or samples from the logits of one position. Returns false if later positions are of no
  /// use, because the sample differs from the draft. This calls no callback, so it can be repeated
  /// after a hardware fault.
  bool read_logits(const Engine& engine, int64_t output, int64_t position, Sampler& sampler);
  int64_t rejected_drafts() const {
    return drafts() == 0 ? 0 : drafts() + 1 - std::ssize(sampled_);
  }
  /// Appends the sampled tokens, and calls the callbacks.
  void advance();

  SlotId slot = kNoSlot;
  MtpProgress mtp;

 private:
  size_t uniform_index(int64_t position) const {
    return (position + 1 - request_.prompt.size()) % uniforms_.size();
  }
  void adjust_logits(std::span<float> logits, std::span<const TokenId> history) const;
  /// Returns whether the answer goes on, with the KV cache that it has.
  bool append(const TokenScore& sampled);
  void emit_text(const std::string& text);
  void finish(FinishReason unless_stopped);

  Request request_;
  Supervisor& supervisor_;
  std::vector<TokenId> tokens_;
  int64_t length_;   // The size of `tokens_` without the drafts.
  int64_t prefill_;  // The prompt's length, or the length at the last forced re-prefill.
  int64_t uncached_at_start_ = 0;
  int64_t end_ = 0;
  std::mt19937_64 random_;
  // The random numbers for the next tokens. The nth new token always gets the nth number.
  std::array<double, kMaxDraftTokens + 1> uniforms_{};
  std::vector<TokenScore> sampled_;
  DraftPolicy policy_;
  bool has_policy_step_ = false;
  int64_t draft_limit_ = 0;
  std::optional<SpeculationResult> speculation_;
  std::vector<TokenScore> prompt_scores_;
  std::optional<text::StreamDecoder> decoder_;
  StopStrings stops_;
  std::string text_;
  bool done_ = false;
};

}  // namespace shardfit
