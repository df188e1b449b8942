#pragma once

#include <cstdint>
#include <optional>

namespace shardfit {

struct Evaluation {
  struct Comparison {
    double baseline_perplexity = 0;
    double kl_divergence = 0;  ///< Nats a token, from the baseline to the model.
    double top1_agreement = 0;
  };

  double perplexity = 0;
  int64_t tokens = 0;  ///< A sample scores its length - 1.
  int64_t samples = 0;
  std::optional<Comparison> comparison;
};

struct BenchOptions {
  int64_t prompt_tokens = 512;
  int64_t new_tokens = 64;
  int64_t repetitions = 5;
  uint64_t seed = 0;
  bool after_prompt = false;  ///< Decoding goes on from the prompt, and not from an empty context.

  /// The context that these options need. Throws if they make no sense.
  int64_t context() const;
};

/// Medians after a warm-up, summed over the batch. A part with no tokens has a speed of 0.
struct BenchResult {
  double prefill_tokens_per_second = 0;
  double decode_tokens_per_second = 0;
  /// How fast the same threads read the weights, at best, when they compute nothing.
  double read_bytes_per_second = 0;
  /// The weights that decoding goes through each second, as a fraction of that.
  double bandwidth_share = 0;
  /// What decoding reads from files for each token, whether or not the page cache holds it.
  double disk_bytes_per_token = 0;
};

}  // namespace shardfit
