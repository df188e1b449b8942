#include "engine/engine.h"

#include "base/error.h"

namespace shardfit {

Engine::Logits Engine::logits(int64_t output) const {
  const std::span<float> values = runner.logits(output);
  const cpu::Peak peak = kernels.find_peak(values);
  check_finite(peak.all_finite);
  return {values, static_cast<TokenId>(peak.index)};
}

void Engine::check_finite(bool logits_are_finite) const {
  if (logits_are_finite) return;
  try {
    runner.check_weights();
  } catch (const InputError& cause) {
    fail<CheckError>("the logits are not finite: {}", cause.what());
  }
  fail<CheckError>("the logits are not finite, though the weights are: the model overflows");
}

void check_tokens(std::span<const TokenId> tokens, int64_t vocabulary, std::string_view where) {
  if (tokens.empty()) fail("{} has no tokens; the model needs at least one", where);
  for (const TokenId token : tokens) {
    if (token >= 0 && token < vocabulary) continue;
    fail("{} has the token id {}, outside the model's vocabulary of {}", where, token, vocabulary);
  }
}

}  // namespace shardfit
