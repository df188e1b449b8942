// Sampling options and results of `Model::generate`.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shardfit/fault.h"
#include "shardfit/speculation.h"

namespace shardfit {

/// Unset options take their values from the model's `generation_config.json`.
struct GenerationOptions {
  std::optional<int64_t> max_new_tokens;  ///< 256 if neither this nor the model sets it.
  std::optional<double> temperature;      ///< 0 selects greedy decoding.
  std::optional<int64_t> top_k;           ///< 0 disables top-k filtering.
  std::optional<double> top_p;
  std::optional<double> min_p;
  std::optional<double> repetition_penalty;
  /// Sampling starts from this same seed for every prompt. If it is unset, the seed is random.
  std::optional<uint64_t> seed;
  std::vector<std::string> stop;
  bool ignore_eos = false;
};

enum class FinishReason {
  stop,    ///< The model produced an EOS token or a stop string.
  length,  ///< `max_new_tokens` or the end of the context was reached.
};

struct Generation {
  std::string text;                ///< Excludes special tokens, and ends before any stop string.
  std::vector<int32_t> token_ids;  ///< Includes the EOS token, if one was generated.
  std::vector<int32_t> prompt_token_ids;
  FinishReason finish_reason = FinishReason::length;
  /// All fault recoveries since the model was created or last given a plan with `dispatch`.
  std::vector<Recovery> recoveries;
  std::optional<SpeculationResult> speculation;  ///< Unset if speculative decoding was off.
};

}  // namespace shardfit
