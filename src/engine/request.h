// A generation request, and its state while the scheduler runs it.
#pragma once

#include <functional>
#include <optional>
#include <random>
#include <string_view>
#include <vector>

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

class RunningRequest {
 public:
  static constexpr SlotId kNoSlot = -1;

  RunningRequest(Request request, Supervisor& supervisor, const text::Tokenizer* tokenizer);

  const Request& request() const { return request_; }
  std::span<const TokenId> tokens() const { return tokens_; }
  bool done() const { return done_; }
  /// Returns the first position whose logits are needed. All later positions need them too.
  int64_t first_wanted() const;
  /// Returns the length that the sequence had when this position first ran. Some RoPE scalings
  /// depend on that length, so recomputing the KV cache must use it again.
  int64_t known_length(int64_t position) const { return std::max(prefill_, position + 1); }

  void start(SlotId claimed, int64_t cached);
  /// Scores or samples from the logits of one position. This calls no callback, so it can be
  /// repeated after a hardware fault.
  void read_logits(const Engine& engine, int64_t output, int64_t position, Sampler& sampler);
  /// Appends the sampled token, and calls the callbacks.
  void advance();

  SlotId slot = kNoSlot;

 private:
  void adjust_logits(std::span<float> logits) const;
  void emit_text(const std::string& text);
  void finish(FinishReason unless_stopped);

  Request request_;
  Supervisor& supervisor_;
  std::vector<TokenId> tokens_;
  int64_t prefill_;  // The prompt's length, or the length at the last forced re-prefill.
  int64_t end_ = 0;
  std::mt19937_64 random_;
  double uniform_;  // The random number for the next token.
  TokenScore sampled_;
  std::vector<TokenScore> prompt_scores_;
  std::optional<text::StreamDecoder> decoder_;
  StopStrings stops_;
  std::string text_;
  bool done_ = false;
};

}  // namespace shardfit
