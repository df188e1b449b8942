// The `OpTest` builders for ops that keep recurrent state.

#include <algorithm>
#include <cmath>

#include "device/selftest/op_test.h"

namespace shardfit {

void OpTest::causal_conv1d(Encoding encoding, int64_t width, int64_t kernel_size) {
  ops_.emplace_back(
      op::CausalConv1d{input(RowKind::tokens, width), weight({encoding, width, kernel_size}, 1),
                       in_out((std::ssize(sequences_) + 1) * (kernel_size - 1) * width),
                       output(RowKind::tokens, width)});
}

// The states of the sequences that start in the call hold NaN.
void OpTest::gated_delta_net(const DeltaNetShape& heads) {
  std::vector<float> states = random_floats((std::ssize(sequences_) + 1) * heads.floats(), 1);
  for (const TokenRecord& token : first_tokens_) {
    if (token.position == 0)
      std::fill_n(&states[token.sequence * heads.floats()], heads.floats(), NAN);
  }
  const auto of_heads = [&](int64_t count, int64_t each) {
    return input(RowKind::tokens, count * each);
  };
  ops_.emplace_back(op::GatedDeltaNet{
      of_heads(heads.key_heads, heads.key_dim), of_heads(heads.key_heads, heads.key_dim),
      of_heads(heads.value_heads, heads.value_dim), of_heads(heads.value_heads, 1),
      of_heads(heads.value_heads, 1), weight({Encoding::f32, 1, heads.value_heads}, 4),
      weight({Encoding::bf16, 1, heads.value_heads}, 1), heads,
      Region(outputs_.emplace_back(add(states))),
      output(RowKind::tokens, heads.value_heads * heads.value_dim)});
}

}  // namespace shardfit
