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
};

/// A model's own settings. `config` supplies the EOS where `generation_config` has none.
GenerationSettings read_generation_defaults(const JsonField& generation_config,
                                            const JsonField& config, const Reporter& reporter);

/// The options, checked, over a model's defaults.
GenerationSettings resolve(const GenerationOptions& options, GenerationSettings defaults);

}  // namespace shardfit
