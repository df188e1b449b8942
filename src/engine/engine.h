#pragma once

#include <span>
#include <string_view>

#include "device/cpu/kernels.h"
#include "runtime/runner.h"

namespace shardfit {

/// A loaded model, with the kernels for the work that stays on the host.
struct Engine {
  struct Logits {
    std::span<float> values;
    TokenId best = 0;
  };

  /// `Runner::logits`, but a CheckError unless all are finite.
  Logits logits(int64_t output) const;
  /// That error. It names the weight to blame, if there is one.
  void check_finite(bool logits_are_finite) const;

  Runner& runner;
  const cpu::Kernels& kernels;
};

/// Refuses no tokens at all, and ids outside the vocabulary. `where` names the input.
void check_tokens(std::span<const TokenId> tokens, int64_t vocabulary, std::string_view where);

}  // namespace shardfit
