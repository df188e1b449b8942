#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shardfit/fault.h"

namespace shardfit {

/// What is left unset comes from the model's `generation_config.json`.
struct GenerationOptions {
  std::optional<int64_t> max_new_tokens;  ///< 256 if that file has none.
  std::optional<double> temperature;      ///< 0 is greedy.
  std::optional<int64_t> top_k;           ///< 0 keeps all.
  std::optional<double> top_p;
  std::optional<double> min_p;
  std::optional<double> repetition_penalty;
  std::optional<uint64_t> seed;  ///< Each prompt starts from it. Without one, sampling is random.
  std::vector<std::string> stop;
  bool ignore_eos = false;
};

enum class FinishReason {
  stop,    ///< An EOS token or a stop string.
  length,  ///< `max_new_tokens` or the end of the context.
};

struct Generation {
  std::string text;                ///< Without special tokens, and up to any stop string.
  std::vector<int32_t> token_ids;  ///< With the EOS.
  std::vector<int32_t> prompt_token_ids;
  FinishReason finish_reason = FinishReason::length;
  std::vector<Recovery> recoveries;  ///< All since the model was dispatched.
};

}  // namespace shardfit
