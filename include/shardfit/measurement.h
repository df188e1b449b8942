// Options and results of `Model::evaluate` and `Model::bench`.
#pragma once

#include <cstdint>
#include <optional>

namespace shardfit {

struct Evaluation {
  struct Comparison {
    double baseline_perplexity = 0;
    double kl_divergence = 0;  ///< KL(baseline || model), in nats per token.
    double top1_agreement = 0;
  };

  double perplexity = 0;
  int64_t tokens = 0;  ///< Number of scored tokens. The first token of a sample is not scored.
  int64_t samples = 0;
  std::optional<Comparison> comparison;
};

struct BenchOptions {
  int64_t prompt_tokens = 512;
  int64_t new_tokens = 64;
  int64_t repetitions = 5;
  uint64_t seed = 0;
  /// Measures decode with the prompt in the KV cache. Otherwise the cache starts empty.
  bool after_prompt = false;

  /// Returns the context length that these options need. Throws if the options are invalid.
  int64_t context() const;
};

/// Median speeds after a warm-up. They count the tokens of the whole batch. A speed is 0 if the
/// options ask for no prompt tokens or no new tokens to measure it with.
struct BenchResult {
  double prefill_tokens_per_second = 0;
  double decode_tokens_per_second = 0;
  /// Peak memory bandwidth, measured by reading the weights without computing anything.
  double read_bytes_per_second = 0;
  /// Weight bytes that decoding reads per second, as a fraction of `read_bytes_per_second`.
  double bandwidth_share = 0;
  /// Bytes that decoding reads from files per token, including reads served by the page cache.
  double disk_bytes_per_token = 0;
};

}  // namespace shardfit
