#pragma once

#include <span>
#include <string_view>

#include "verify/supervisor.h"

namespace shardfit {

/// A loaded model, as the work that stays on the host sees it.
struct Engine {
  struct Logits {
    std::span<float> values;
    TokenId best = 0;
  };

  Runner& runner() const { return supervisor.runner(); }
  const cpu::Kernels& kernels() const { return supervisor.kernels(); }
  /// `Runner::logits` of the output that follows `history`, or a NotFiniteError.
  Logits logits(int64_t output, std::span<const TokenId> history) const;

  Supervisor& supervisor;
};

/// Refuses no tokens at all, and ids outside the vocabulary. `where` names the input.
void check_tokens(std::span<const TokenId> tokens, int64_t vocabulary, std::string_view where);

}  // namespace shardfit
