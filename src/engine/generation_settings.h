// Combines a model's generation_config.json with the user's generation options.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "engine/sampler.h"
#include "shardfit/generation.h"
#include "shardfit/reporter.h"

namespace shardfit {

/// The fully resolved settings of one request.
struct GenerationSettings {
  Sampling sampling;
  std::vector<TokenId> eos;
  int64_t max_new_tokens = 0;  ///< In a model's defaults, 0 means that no limit is set.
  std::optional<uint64_t> seed;
  std::vector<std::string> stop;
  // These three follow OpenAI's API. They adjust the logits before `sampling` applies.
  std::vector<std::pair<TokenId, float>> logit_bias;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  std::vector<TokenId> suppressed;  ///< Tokens that are never sampled.

  bool adjusts_logits() const {
    return !logit_bias.empty() || !suppressed.empty() || presence_penalty != 0 ||
           frequency_penalty != 0;
  }
};

/// Returns the `eos_token_id` of `generation_config`, or else that of `config`.
std::vector<TokenId> read_declared_eos(const JsonField& generation_config, const JsonField& config);

/// Reads a model's default settings. Warns about each unsupported key that would change the output.
GenerationSettings read_generation_defaults(const JsonField& generation_config,
                                            const JsonField& config, const Reporter& reporter);

/// Applies the options over a model's defaults, and validates the result. `default_max_tokens`
/// applies if neither the options nor the defaults limit the output's length.
GenerationSettings resolve(const GenerationOptions& options, GenerationSettings defaults,
                           int64_t default_max_tokens = 256);

}  // namespace shardfit
