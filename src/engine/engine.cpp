#include "engine/engine.h"

#include "base/error.h"

namespace shardfit {

Engine::Logits Engine::logits(int64_t output, std::span<const TokenId> history) const {
  const std::span<float> values = runner().logits(output);
  const cpu::ArgMax arg_max = kernels().argmax(values);
  if (!arg_max.all_finite) throw NotFiniteError(history);
  return {values, static_cast<TokenId>(arg_max.index)};
}

void check_tokens(std::span<const TokenId> tokens, int64_t vocabulary, std::string_view where) {
  if (tokens.empty()) fail("{} has no tokens; the model needs at least one", where);
  for (const TokenId token : tokens) {
    if (token >= 0 && token < vocabulary) continue;
    fail("{} has the token id {}, outside the model's vocabulary of {}", where, token, vocabulary);
  }
}

}  // namespace shardfit
