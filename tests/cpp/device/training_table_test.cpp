// Op tests for the ops that only training uses.

#include "quantized_cases.h"
#include "step_table.h"

namespace shardfit::test {
namespace {

// These sizes give the CPU a workspace with room for a whole panel.
const Runs kManyTokens = {{0, 25}};
const StepSizes kWholePanel{.widest_input = 1024};

TEST_P(StepTable, GemmTakesEitherSideTransposed) {
  constexpr std::array<int64_t, 4> kShapes[] = {
      {1, 1, 1, 1}, {1, 70, 401, 1}, {53, 16, 9, 1}, {7, 147, 33, 2}, {101, 5, 20, 3}};
  for (const auto& shape : kShapes) {
    const auto add = [&](StepCase& steps) {
      for (int form = 0; form < 4; ++form) {
        steps.multiply({.left = {.transposed = form % 2 == 1},
                        .right = {.transposed = form >= 2},
                        .rows = shape[0],
                        .columns = shape[1],
                        .depth = shape[2],
                        .adds = form % 3 == 0,
                        .batch = shape[3]});
      }
    };
    EXPECT_LT(error_of(kManyTokens, kWholePanel, add), kTolerance) << testing::PrintToString(shape);
  }
}

TEST_P(StepTable, GemmReadsWeightsOfEveryEncoding) {
  std::vector<Matrix> weights;
  for (const Encoding encoding : kEncodings) weights.push_back({encoding, 390, 37});
  for (const Encoding encoding : kQuantized) {
    std::ranges::copy_if(quantized_matrices(encoding), std::back_inserter(weights),
                         [](const Matrix& matrix) {
                           return matrix.rows * matrix.columns < 13'000 && matrix.columns < 600;
                         });
  }
  for (const Matrix& matrix : weights) {
    const auto add = [&](StepCase& steps) {
      steps.multiply({.rows = 7,
                      .columns = matrix.columns,
                      .depth = matrix.rows,
                      .adds = matrix.rows % 2 == 0,
                      .weight = Weight{.matrix = matrix}});
    };
    EXPECT_LT(error_of(kManyTokens, kWholePanel, add), kTolerance) << describe(matrix, 7, false);
  }
}

TEST_P(StepTable, RowwiseTrainingOps) {
  for (const int64_t width : {3, 16, 131, 4100}) {
    const auto add = [&](StepCase& steps) {
      steps.flat_rules(width);
      steps.row_rules(width);
    };
    EXPECT_LT(error_of({{0, 1}}, {}, add), kTolerance) << width;
  }
}

}  // namespace
}  // namespace shardfit::test
