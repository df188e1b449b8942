#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "engine/sampler.h"
#include "shardfit/generation.h"
#include "shardfit/reporter.h"

namespace shardfit {

/// How to generate, with nothing left open.
struct GenerationSettings {
  Sampling sampling;
  std::vector<TokenId> eos;
  int64_t max_new_tokens = 0;  ///< Among a model's defaults, 0 means that it has none.
  std::optional<uint64_t> seed;
  std::vector<std::string> stop;
  // As OpenAI has them. They change the logits before `sampling` does.
  std::vector<std::pair<TokenId, float>> logit_bias;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  std::vector<TokenId> suppressed;  ///< These are never picked.

  bool adjusts_logits() const {
    return !logit_bias.empty() || !suppressed.empty() || presence_penalty != 0 ||
           frequency_penalty != 0;
  }
};

/// The `eos_token_id` of `generation_config`, or else that of `config`.
std::vector<TokenId> read_declared_eos(const JsonField& generation_config, const JsonField& config);

/// A model's own settings. It warns of each that would change answers and is not applied.
GenerationSettings read_generation_defaults(const JsonField& generation_config,
                                            const JsonField& config, const Reporter& reporter);

/// The options, checked, over a model's defaults. `usual_tokens` limits an answer if neither does.
GenerationSettings resolve(const GenerationOptions& options, GenerationSettings defaults,
                           int64_t usual_tokens = 256);

}  // namespace shardfit
