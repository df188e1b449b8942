#pragma once

#include <exception>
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
  /// Each piece is valid UTF-8, and the pieces joined are the result's text.
  std::function<void(std::string_view)> on_text;
  std::function<void(Generation)> on_done;

  bool continues_prompt = false;  ///< The text is to be read on from the prompt's.
  /// With this, each new token is scored beside so many of the likeliest.
  std::optional<int64_t> top_logprobs;
  bool scores_prompt = false;  ///< So is each of the prompt's, but the first.
  /// Before the tokens' text. Those of the prompt come together.
  std::function<void(std::span<const TokenScore>)> on_scores;
  /// Once, with how many of the prompt's tokens were found in the cache.
  std::function<void(int64_t)> on_start;
  /// If it says so, the request ends with no further call.
  std::function<bool()> is_cancelled;
  /// While it says so, the request gets no further tokens and leaves the batch to others.
  std::function<bool()> is_paused;
  /// For logits that the model itself makes NaN or infinite. Without it, the step throws.
  std::function<void(const Error&)> on_error;
};

/// One request on its way: its tokens so far, and its text.
class RunningRequest {
 public:
  static constexpr SequenceId kNoSequence = -1;

  RunningRequest(Request request, Supervisor& supervisor, const text::Tokenizer* tokenizer);

  const Request& request() const { return request_; }
  std::span<const TokenId> tokens() const { return tokens_; }
  bool done() const { return done_; }
  /// The logits of this position and all later ones are wanted.
  int64_t first_wanted() const;
  /// As it was when the token was first fed, so that a cache comes out the same a second time.
  int64_t known_length(int64_t position) const { return std::max(prefill_, position + 1); }

  void start(SequenceId claimed, int64_t cached);
  /// Reads the logits of a position. It shows nothing, and may be done again.
  void read(const Engine& engine, int64_t output, int64_t position, Sampler& sampler);
  /// Releases the token that follows the last.
  void advance();

  SequenceId sequence = kNoSequence;

 private:
  void adjust(std::span<float> logits) const;
  void release(const std::string& text);
  void finish(FinishReason unless_stopped);

  Request request_;
  Supervisor& supervisor_;
  std::vector<TokenId> tokens_;
  int64_t prefill_;  // The tokens that are fed as one prompt.
  int64_t end_ = 0;
  std::mt19937_64 random_;
  double uniform_;  // For the next token.
  TokenScore picked_;
  std::vector<TokenScore> prompt_scores_;
  std::optional<text::StreamDecoder> decoder_;
  StopStrings stops_;
  std::string text_;
  bool done_ = false;
};

}  // namespace shardfit
