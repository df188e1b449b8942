#include "step_table.h"

#include "encoding/cpu_workspace.h"

namespace shardfit::test {
namespace {

TEST_P(StepTable, Linear) {
  const std::pair<int64_t, int64_t> shapes[] = {{1, 1},   {3, 7},    {16, 32},
                                                {37, 67}, {130, 72}, {20, 1100}};
  int variant = 0;
  for (const int64_t tokens : {1, 2, 3, 4, 7, 24, 25, 26, 27, 28, 29, 54}) {
    for (const auto& shape : shapes) {
      const auto add = [&, first = variant++](StepCase& steps) {
        for (int i = 0; i < 3; ++i) {
          steps.linear({kEncodings[i], shape.first, shape.second},
                       static_cast<Epilogue>((first + i + tokens) % 3), (first + i) % 2 == 0,
                       static_cast<Rows>((first / 2 + i) % 4 % 3));
        }
      };
      EXPECT_LT(error_of({{0, tokens}}, {shape.second}, add), kTolerance)
          << tokens << " tokens, " << shape.first << " by " << shape.second;
    }
  }
}

TEST_P(StepTable, LinearOverSeveralPanelsAndSharedTokens) {
  const auto wide = [](StepCase& steps) {
    steps.linear({Encoding::bf16, 150, 2100}, Epilogue::add, true);
  };
  EXPECT_LT(error_of({{0, 25}}, {.widest_input = 2100, .threads = 1}, wide), kTolerance);
  const auto narrow = [](StepCase& steps) {
    steps.linear({Encoding::bf16, 5, 40}, Epilogue::silu_gate, true);
  };
  EXPECT_LT(error_of({{0, 77}}, {40}, narrow), kTolerance);
}

TEST_P(StepTable, Attention) {
  struct Case {
    Runs runs;
    int64_t heads, head_dim, group, window;
  };
  const Case cases[] = {
      {{{0, 1}}, 1, 2, 1, 0},
      {{{0, 37}}, 2, 16, 2, 0},
      {{{5, 1}, {0, 5}, {30, 11}}, 2, 24, 3, 0},
      {{{0, 40}, {15, 2}, {47, 1}}, 1, 8, 1, 8},
      {{{16, 1}, {31, 3}}, 1, 64, 7, 1},
      {{{250, 13}}, 1, 32, 4, 0},  // Over two spans.
      {{{700, 1}}, 2, 18, 5, 0},   // Split over the context.
      {{{600, 2}, {3, 1}}, 1, 16, 2, 400},
      {{{70, 3}}, 1, 128, 4, 0},
      {{{9, 1}}, 1, 200, 9, 0},
      {{{20, 2}}, 1, cpu::kLargestHeadDim, 3, 0},
  };
  for (const Case& given : cases) {
    for (const KvEncoding encoding : kKvEncodings) {
      const auto add = [&](StepCase& steps) {
        steps.attention({encoding, given.heads, given.head_dim}, given.group, given.window);
      };
      EXPECT_LT(error_of(given.runs, {.head_dim = given.head_dim}, add), kTolerance)
          << "case " << &given - cases << ", encoding " << static_cast<int>(encoding);
    }
  }
}

TEST_P(StepTable, RowWiseSteps) {
  for (const int64_t tokens : {1, 2, 7}) {
    for (const int64_t width : {2, 16, 70, 258}) {
      const auto add = [&](StepCase& steps) {
        for (const Encoding encoding : kEncodings) {
          steps.embed(encoding, width + 1, false);
          steps.embed(encoding, width, true);
          steps.norm(encoding, width + 1, 1);
          steps.norm(encoding, width, 3);
        }
        steps.rope(width, 3);
        steps.combine(Epilogue::add, width);
        steps.combine(Epilogue::silu_gate, width + 1);
        steps.select(width);
      };
      EXPECT_LT(error_of({{0, tokens}}, {}, add), kTolerance) << tokens << " by " << width;
    }
  }
}

TEST_P(StepTable, ChainsThatADeviceMayFuse) {
  for (const int64_t tokens : {1, 3, 8, 11}) {
    const auto add = [](StepCase& steps) {
      for (const Encoding encoding : kEncodings) {
        steps.normed_products({encoding, 7, 1048}, true, false);
        steps.normed_products({encoding, 7, 1048}, false, false);
        steps.normed_products({encoding, 4, 37}, true, false);
      }
      steps.attention({KvEncoding::f32, 2, 22}, 3, 0, true);
    };
    EXPECT_LT(error_of({{13, tokens}}, {1048, 22}, add), kTolerance) << tokens << " tokens";
  }
}

}  // namespace
}  // namespace shardfit::test
