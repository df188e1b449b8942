// Scores given tokens: logits for each position, perplexity, and KL divergence from a baseline.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "engine/engine.h"
#include "shardfit/measurement.h"

namespace shardfit {

/// Yields the logits of each token of one sequence in order, in bounded memory.
class LogitStream {
 public:
  /// The first `prefill` tokens run in chunks, and the rest run one at a time. The tokens must have
  /// passed `check_scoring_input`.
  LogitStream(const Engine& engine, std::span<const TokenId> tokens, int64_t prefill);

  Engine::Logits next();

 private:
  void feed_chunk();

  Engine engine_;
  std::span<const TokenId> tokens_;
  int64_t prefill_;
  Range ready_;  // The positions whose logits the last forward call computed.
  int64_t position_ = 0;
  std::vector<BatchToken> batch_;
};

/// Throws if the tokens are invalid or exceed the context. `where` names the input in the message.
void check_scoring_input(std::span<const TokenId> tokens, int64_t vocabulary, int64_t context,
                         std::string_view where);

/// Accumulates perplexity over samples. With a baseline model, it also accumulates KL divergence
/// and top-1 agreement.
class Evaluator {
 public:
  Evaluator(const Engine& model, std::optional<Engine> baseline);

  void add(std::span<const TokenId> sample, std::string_view where);
  int64_t tokens() const { return tokens_; }
  Evaluation result() const;

 private:
  void compare(const Engine::Logits& model, double model_log_sum_exp,
               const Engine::Logits& baseline, TokenId target);

  Engine model_;
  std::optional<Engine> baseline_;
  std::vector<float> weights_;
  int64_t samples_ = 0;
  int64_t tokens_ = 0;
  int64_t top1_matches_ = 0;
  double nll_sum_ = 0;
  double baseline_nll_sum_ = 0;
  double kl_sum_ = 0;
};

}  // namespace shardfit
