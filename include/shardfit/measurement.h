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
  bool after_prompt = false;  ///< Decodes after the prompt instead of from an empty context.

  /// Returns the context length that these options need. Throws if the options are invalid.
  int64_t context() const;
};

/// Median speeds after a warm-up, summed over the batch. A phase with no tokens has speed 0.
struct BenchResult {
  double prefill_tokens_per_second = 0;
  double decode_tokens_per_second = 0;
  /// Peak memory bandwidth of the same threads when they only read the weights.
  double read_bytes_per_second = 0;
  /// Weight bytes that decoding reads per second, as a fraction of `read_bytes_per_second`.
  double bandwidth_share = 0;
  /// Bytes that decoding reads from files per token, including reads served by the page cache.
  double disk_bytes_per_token = 0;
};

}  // namespace shardfit
