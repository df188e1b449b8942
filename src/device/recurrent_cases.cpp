// The `OpTest` builders for ops that keep recurrent state.

#include <algorithm>
#include <cmath>

#include "device/step_case.h"

namespace shardfit {

void StepCase::convolve(Encoding encoding, int64_t width, int64_t taps) {
  ops_.emplace_back(op::Convolve{input(RowKind::tokens, width), weight({encoding, width, taps}, 1),
                                 changing((std::ssize(runs_) + 1) * (taps - 1) * width),
                                 output(RowKind::tokens, width)});
}

// The states of the sequences that start in the call hold NaN.
void StepCase::delta(const DeltaNetShape& heads) {
  std::vector<float> states = random_floats((std::ssize(runs_) + 1) * heads.floats(), 1);
  for (const TokenRecord& token : first_tokens_) {
    if (token.position == 0)
      std::fill_n(&states[token.sequence * heads.floats()], heads.floats(), NAN);
  }
  const auto of_heads = [&](int64_t count, int64_t each) {
    return input(RowKind::tokens, count * each);
  };
  ops_.emplace_back(
      op::Delta{of_heads(heads.key_heads, heads.key_dim), of_heads(heads.key_heads, heads.key_dim),
                of_heads(heads.value_heads, heads.value_dim), of_heads(heads.value_heads, 1),
                of_heads(heads.value_heads, 1), weight({Encoding::f32, 1, heads.value_heads}, 4),
                weight({Encoding::bf16, 1, heads.value_heads}, 1), heads,
                Region(outputs_.emplace_back(add(states))),
                output(RowKind::tokens, heads.value_heads * heads.value_dim)});
}

}  // namespace shardfit
