// The `OpTest` builders for ops that only training uses.

#include "device/step_case.h"

namespace shardfit {

// Rows and matrices are padded, so that a kernel which ignores a stride fails.
op::Strided StepCase::strided(int64_t rows, int64_t columns, int64_t batch, bool transposed) {
  const int64_t stride = (transposed ? rows : columns) + 3;
  const int64_t each = (transposed ? columns : rows) * stride + 1;
  return {add(random_floats(batch * each, 0.5F)), stride, each, transposed};
}

Region StepCase::changing(int64_t count, float spread) {
  return outputs_.emplace_back(add(random_floats(count, spread)));
}

void StepCase::multiply(op::Multiply product) {
  product.left = strided(product.rows, product.depth, product.batch, product.left.transposed);
  if (product.weight) {
    product.weight = weight(product.weight->matrix, 0.5F);
  } else {
    product.right =
        strided(product.depth, product.columns, product.batch, product.right.transposed);
  }
  product.out = strided(product.rows, product.columns, product.batch, false);
  outputs_.push_back(product.out.region);
  ops_.emplace_back(product);
}

void StepCase::flat_rules(int64_t count) {
  const rule::Flat all{count};
  const auto given = [&](int64_t floats) { return add(random_floats(floats, 3)); };
  ops_.emplace_back(rule::Fill{all, changing(count), 1.5F});
  for (const Encoding encoding : {Encoding::f32, Encoding::f16, Encoding::bf16}) {
    ops_.emplace_back(rule::Widen{all, weight({encoding, 1, count}, 1), 1, changing(count)});
  }
  for (const UnaryOp::Kind kind : {UnaryOp::Kind::gelu, UnaryOp::Kind::soft_cap}) {
    ops_.emplace_back(
        rule::ActivationGradient{all, given(count), {kind, 2}, given(count), changing(count)});
  }
  ops_.emplace_back(rule::GateGradient{all,
                                       given(count),
                                       given(count),
                                       1,
                                       Epilogue::gelu_gate,
                                       {},
                                       changing(count),
                                       changing(count),
                                       changing(count)});
  const Region both = changing(2 * count, 3);
  ops_.emplace_back(rule::GateGradient{all,
                                       both,
                                       both.words_from(1),
                                       2,
                                       Epilogue::silu_gate,
                                       {2, 1.7F, 1},
                                       changing(count),
                                       both,
                                       both.words_from(1)});

  std::vector<float> squares = random_floats(count, 1);
  for (float& value : squares) value = value < 0 ? 0 : value + 0.1F;
  const Region mask = outputs_.emplace_back(add(squares));
  const Region gradients = changing(count);
  ops_.emplace_back(rule::SquareSums{all, gradients, mask, changing(all.rows())});
  ops_.emplace_back(rule::Adam{all, changing(count), gradients, changing(count, 1e-9F), mask, 0.5F,
                               0.9F, 0.1F, 2});
}

void StepCase::row_rules(int64_t width) {
  constexpr int64_t kRows = 4;
  const rule::Rowed rows{kRows, width};
  const int64_t count = kRows * width;
  const auto given = [&](int64_t floats = 0) {
    return add(random_floats(floats == 0 ? count : floats, 2));
  };
  ops_.emplace_back(rule::Gather{rows, given(), add(std::vector{3, 0, 3, 1}), changing(count)});
  ops_.emplace_back(
      rule::Scatter{kRows, width, given(), add(std::vector{3, -1, 3, 1}), 2, changing(count)});
  for (const bool centred : {false, true}) {
    ops_.emplace_back(rule::NormGradient{rows,
                                         given(),
                                         given(width),
                                         {.epsilon = 0.1F, .is_layer_norm = centred},
                                         given(),
                                         changing(count),
                                         centred,
                                         centred ? changing(count) : Region()});
  }
  ops_.emplace_back(
      rule::ScoreGradient{rows, changing(count), changing(count), 2, width - 2, 0, 0.7F});
  ops_.emplace_back(rule::ScoreGradient{rows, changing(count), changing(count), 2, width - 2, 3,
                                        0.7F, 1.5F, given(4), changing(8), 2, 4});
  const auto last = static_cast<int32_t>(width - 1);
  const Region targets = add(std::vector{0, last, 1, last});
  for (const bool taught : {false, true}) {
    ops_.emplace_back(rule::Loss{rows, changing(count, 9), targets,
                                 taught ? changing(count, 9) : Region(), 0.5F, changing(kRows)});
  }
  const Region choices = add(std::vector<RoutedExpert>{
      {1, 0.5F}, {0, 0.25F}, {0, 0.75F}, {static_cast<float>(last), 0.125F}});
  ops_.emplace_back(
      rule::MixGradient{rows, given(), choices, 2, given(), changing(count), changing(2 * kRows)});
  for (const bool renormalized : {false, true}) {
    ops_.emplace_back(rule::RouteGradient{
        {2, width}, given(), choices, {2, renormalized}, given(2 * kRows), changing(2 * width)});
  }
  for (const bool by_scores : {false, true}) {
    const rule::Reweigh forward = reweighing(width + 1, RowKind::tokens, by_scores);
    ops_.emplace_back(
        rule::ReweighGradient{{1, width + 1}, forward, given(4), changing(4), changing(width + 1)});
  }
}

}  // namespace shardfit
