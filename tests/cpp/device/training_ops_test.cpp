// Op tests for the ops that only training uses.

#include "op_suite.h"
#include "quantized_cases.h"

namespace shardfit::test {
namespace {

// These sizes give the CPU a workspace with room for a whole panel.
const SequenceSpans kManyTokens = {{0, 25}};
const OpTestSizes kWholePanel{.widest_input = 1024};

TEST_P(OpSuite, GemmTakesEitherSideTransposed) {
  constexpr std::array<int64_t, 4> kShapes[] = {
      {1, 1, 1, 1}, {1, 70, 401, 1}, {53, 16, 9, 1}, {7, 147, 33, 2}, {101, 5, 20, 3}};
  for (const auto& shape : kShapes) {
    const auto add = [&](OpTest& ops) {
      for (int form = 0; form < 8; ++form) {
        ops.gemm({.left = {.transposed = form % 2 == 1},
                  .right = {.transposed = form % 4 >= 2},
                  .m = shape[0],
                  .n = shape[1],
                  .k = shape[2],
                  .accumulate = form % 3 == 0,
                  .batch = shape[3],
                  .quantize_activations = form >= 4});
      }
    };
    EXPECT_LT(error_of(kManyTokens, kWholePanel, add), kTolerance) << testing::PrintToString(shape);
  }
}

TEST_P(OpSuite, GemmReadsWeightsOfEveryEncoding) {
  std::vector<Matrix> weights;
  for (const Encoding encoding : kEncodings) weights.push_back({encoding, 390, 37});
  for (const Encoding encoding : kQuantized) {
    std::ranges::copy_if(quantized_matrices(encoding), std::back_inserter(weights),
                         [](const Matrix& matrix) {
                           return matrix.rows * matrix.columns < 13'000 && matrix.columns < 600;
                         });
  }
  for (const Matrix& matrix : weights) {
    const auto add = [&](OpTest& ops) {
      ops.gemm({.m = 7,
                .n = matrix.columns,
                .k = matrix.rows,
                .accumulate = matrix.rows % 2 == 0,
                .weight = Weight{.matrix = matrix}});
    };
    EXPECT_LT(error_of(kManyTokens, kWholePanel, add), kTolerance) << describe(matrix, 7, false);
  }
}

TEST_P(OpSuite, RowwiseTrainingOps) {
  for (const int64_t width : {3, 16, 131, 4100}) {
    const auto add = [&](OpTest& ops) {
      ops.flat_training_ops(width);
      ops.row_training_ops(width);
    };
    EXPECT_LT(error_of({{0, 1}}, {}, add), kTolerance) << width;
  }
}

}  // namespace
}  // namespace shardfit::test
