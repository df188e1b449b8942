// The handle through which generation, scoring and benchmarks use a loaded model.
#pragma once

#include <span>
#include <string_view>

#include "base/error.h"
#include "health/supervisor.h"

namespace shardfit {

/// A non-owning view of a `Supervisor`'s model. It stays valid when a fault causes a reload.
struct Engine {
  struct Logits {
    std::span<float> values;
    TokenId best = 0;
  };

  Runner& runner() const { return supervisor.runner(); }
  const cpu::Kernels& kernels() const { return supervisor.kernels(); }
  /// Returns `Runner::logits` and their argmax. If a logit is NaN or infinite, throws a
  /// NotFiniteError that carries `history`. `history` holds the tokens that led to this output.
  Logits logits(int64_t output, std::span<const TokenId> history) const {
    const std::span<float> values = runner().logits(output);
    const cpu::ArgMax arg_max = kernels().argmax(values);
    if (!arg_max.all_finite) throw NotFiniteError(history);
    return {values, static_cast<TokenId>(arg_max.index)};
  }

  Supervisor& supervisor;
  Supervisor* draft_model = nullptr;  ///< Set if the plan has a draft model or an MTP head.
};

/// Throws if `tokens` is empty or has an id outside the vocabulary. `where` names the input in the
/// message.
inline void check_tokens(std::span<const TokenId> tokens, int64_t vocabulary,
                         std::string_view where) {
  if (tokens.empty()) fail("{} has no tokens; the model needs at least one", where);
  for (const TokenId token : tokens) {
    if (token >= 0 && token < vocabulary) continue;
    fail("{} has the token id {}, outside the model's vocabulary of {}", where, token, vocabulary);
  }
}

}  // namespace shardfit
