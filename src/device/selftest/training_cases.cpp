// The `OpTest` builders for ops that only training uses.

#include "device/selftest/op_test.h"

namespace shardfit {

// Rows and matrices are padded, so that a kernel which ignores a stride fails.
op::StridedMatrix OpTest::strided(int64_t rows, int64_t columns, int64_t batch, bool transposed) {
  const int64_t stride = (transposed ? rows : columns) + 3;
  const int64_t each = (transposed ? columns : rows) * stride + 1;
  return {add(random_floats(batch * each, 0.5F)), stride, each, transposed};
}

void OpTest::gemm(op::Gemm gemm_op) {
  gemm_op.left = strided(gemm_op.m, gemm_op.k, gemm_op.batch, gemm_op.left.transposed);
  if (gemm_op.weight) {
    gemm_op.weight = weight(gemm_op.weight->matrix, 0.5F);
  } else {
    gemm_op.right = strided(gemm_op.k, gemm_op.n, gemm_op.batch, gemm_op.right.transposed);
  }
  gemm_op.out = strided(gemm_op.m, gemm_op.n, gemm_op.batch, false);
  outputs_.push_back(gemm_op.out.region);
  ops_.emplace_back(gemm_op);
}

void OpTest::flat_training_ops(int64_t count) {
  const rowwise::FlatShape all{count};
  const auto random_input = [&](int64_t floats) { return add(random_floats(floats, 3)); };
  ops_.emplace_back(rowwise::Fill{all, in_out(count), 1.5F});
  for (const Encoding encoding : {Encoding::f32, Encoding::f16, Encoding::bf16}) {
    ops_.emplace_back(rowwise::Upcast{all, weight({encoding, 1, count}, 1), 1, in_out(count)});
  }
  for (const UnaryOp::Kind kind : {UnaryOp::Kind::gelu, UnaryOp::Kind::soft_cap}) {
    ops_.emplace_back(rowwise::UnaryGradient{
        all, random_input(count), {kind, 2}, random_input(count), in_out(count)});
  }
  ops_.emplace_back(
      rowwise::ExactGeluGradient{all, random_input(count), random_input(count), in_out(count)});
  ops_.emplace_back(rowwise::GateGradient{all,
                                          random_input(count),
                                          random_input(count),
                                          1,
                                          Epilogue::gelu_gate,
                                          {},
                                          in_out(count),
                                          in_out(count),
                                          in_out(count)});
  const Region both = in_out(2 * count, 3);
  ops_.emplace_back(rowwise::GateGradient{all,
                                          both,
                                          both.words_from(1),
                                          2,
                                          Epilogue::silu_gate,
                                          {2, 1.7F, 1},
                                          in_out(count),
                                          both,
                                          both.words_from(1)});

  std::vector<float> squares = random_floats(count, 1);
  for (float& value : squares) value = value < 0 ? 0 : value + 0.1F;
  const Region mask = outputs_.emplace_back(add(squares));
  const Region gradients = in_out(count);
  ops_.emplace_back(rowwise::SumOfSquares{all, gradients, mask, in_out(all.rows())});
  ops_.emplace_back(rowwise::AdamW{all, in_out(count), gradients, in_out(count, 1e-9F), mask, 0.5F,
                                   0.9F, 0.1F, 2});
}

void OpTest::row_training_ops(int64_t width) {
  constexpr int64_t kRows = 4;
  const rowwise::RowShape rows{kRows, width};
  const int64_t count = kRows * width;
  const auto random_input = [&](int64_t floats = 0) {
    return add(random_floats(floats == 0 ? count : floats, 2));
  };
  ops_.emplace_back(
      rowwise::Gather{rows, random_input(), add(std::vector{3, 0, 3, 1}), in_out(count)});
  ops_.emplace_back(rowwise::Scatter{kRows, width, random_input(), add(std::vector{3, -1, 3, 1}), 2,
                                     in_out(count)});
  for (const bool is_layer_norm : {false, true}) {
    ops_.emplace_back(rowwise::NormGradient{rows,
                                            random_input(),
                                            random_input(width),
                                            {.epsilon = 0.1F, .is_layer_norm = is_layer_norm},
                                            random_input(),
                                            in_out(count),
                                            is_layer_norm,
                                            is_layer_norm ? in_out(count) : Region()});
  }
  ops_.emplace_back(
      rowwise::AttentionScoreGradient{rows, in_out(count), in_out(count), 2, width - 2, 0, 0.7F});
  ops_.emplace_back(rowwise::AttentionScoreGradient{rows, in_out(count), in_out(count), 2,
                                                    width - 2, 3, 0.7F, 1.5F, random_input(4),
                                                    in_out(8), 2, 4});
  const auto last = static_cast<int32_t>(width - 1);
  const Region targets = add(std::vector{0, last, 1, last});
  for (const bool has_teacher : {false, true}) {
    ops_.emplace_back(rowwise::Loss{rows, in_out(count, 9), targets,
                                    has_teacher ? in_out(count, 9) : Region(), 0.5F,
                                    in_out(kRows)});
  }
  const Region routed = add(std::vector<RoutedExpert>{
      {1, 0.5F}, {0, 0.25F}, {0, 0.75F}, {static_cast<float>(last), 0.125F}});
  ops_.emplace_back(rowwise::MoeCombineGradient{rows, random_input(), routed, 2, random_input(),
                                                in_out(count), in_out(2 * kRows)});
  for (const bool renormalized : {false, true}) {
    ops_.emplace_back(rowwise::RouteGradient{{2, width},
                                             random_input(),
                                             routed,
                                             {2, renormalized},
                                             random_input(2 * kRows),
                                             in_out(2 * width)});
  }
  for (const bool by_scores : {false, true}) {
    const rowwise::RouterWeights forward = router_weights_op(width + 1, RowKind::tokens, by_scores);
    ops_.emplace_back(rowwise::RouterWeightsGradient{
        {1, width + 1}, forward, random_input(4), in_out(4), in_out(width + 1)});
  }
}

}  // namespace shardfit
