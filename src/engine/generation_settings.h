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
  int64_t max_new_tokens = 0;
  std::optional<uint64_t> seed;
  std::vector<std::string> stop;
  // As OpenAI has them. They change the logits before `sampling` does.
  std::vector<std::pair<TokenId, float>> logit_bias;
  float presence_penalty = 0;
  float frequency_penalty = 0;

  bool adjusts_logits() const {
    return !logit_bias.empty() || presence_penalty != 0 || frequency_penalty != 0;
  }
};

/// A model's own settings. `config` supplies the EOS where `generation_config` has none.
GenerationSettings read_generation_defaults(const JsonField& generation_config,
                                            const JsonField& config, const Reporter& reporter);

/// The options, checked, over a model's defaults.
GenerationSettings resolve(const GenerationOptions& options, GenerationSettings defaults);

}  // namespace shardfit
