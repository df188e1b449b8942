// Op tests for sharded models: remote embedding rows and experts, column copies, and the odd shapes
// that sharding produces.

#include "quantized_cases.h"
#include "step_table.h"

namespace shardfit::test {
namespace {

using Slots = ExpertsCase::Slots;

// These reach each matmul path: one token, a few tokens, and panels or cuBLAS.
constexpr int64_t kTokenCounts[] = {1, 3, 25};
constexpr int64_t kCutGroups[] = {1, 2, 8, 16, 48, 64};

/// Returns block FP8 that starts inside a block, MXFP4, NVFP4 and integer layouts.
std::vector<Matrix> cut_matrices(int64_t rows, int64_t columns, int64_t group) {
  using enum Encoding;
  return {
      {e4m3, rows, columns, {.block_rows = 128, .group = group, .skipped_rows = 125}},
      {e2m1, rows, columns, {.type = ScaleType::e8m0, .group = group}},
      {e2m1, rows, columns, {.type = ScaleType::e4m3, .group = group, .has_global_scale = true}},
      {int8, rows, columns, {.type = ScaleType::bf16, .group = group}},
      {uint8, rows, columns, {.type = ScaleType::f16, .group = group, .zero_points = true}},
      {uint4, rows, columns, {.type = ScaleType::f16, .group = group, .zero_points = true}},
      {uint3, rows, columns, {.type = ScaleType::f16, .group = group, .zero_points = true}},
      {uint2, rows, columns, {.type = ScaleType::bf16, .group = group}},
  };
}

TEST_P(StepTable, EmbedGivesZerosForRemoteRows) {
  std::vector<Matrix> tables = cut_matrices(0, 37, 16);
  for (const Encoding encoding : kEncodings) tables.push_back({encoding, 0, 37});
  tables.push_back({Encoding::uint4, 0, 40, {.group = 8, .act_order = true}});
  // The last range holds none of the requested rows.
  for (const Range held : {Range{0, 4}, Range{4, 9}, Range{7, 8}, Range{100, 101}}) {
    const auto add = [&](StepCase& steps) {
      for (const Matrix& table : tables) {
        for (const bool gathered : {false, true}) {
          steps.embed(table, gathered, false, 2.5F, held);
          steps.embed(table, gathered, true, 1, held);
        }
      }
    };
    EXPECT_LT(error_of({{2, 9}}, {}, add), kTolerance) << held.begin;
  }
}

TEST_P(StepTable, RouteGivesLocalExpertIndices) {
  const auto add = [](StepCase& steps) {
    for (const bool renormalized : {true, false}) {
      steps.route(4, {4, renormalized, {1, 2}});
      steps.route(8, {2, renormalized, {0, 3}});
      steps.route(67, {5, renormalized, {30, 67}});
      steps.route(128, {40, renormalized, {43, 86}}, RowKind::outputs);
    }
  };
  EXPECT_LT(error_of({{0, 1}}, {}, add), kTolerance);
  EXPECT_LT(error_of({{0, 9}}, {}, add), kTolerance);
}

TEST_P(StepTable, MoeSkipsRemoteExperts) {
  using enum Encoding;
  const ActivationQuant fixed{ActivationQuant::Codes::int8, ActivationQuant::Scope::fixed};
  const ExpertsCase cases[] = {
      {.gate = {bf16, 9, 16}, .elsewhere = 5},
      {.gate = {f32, 5, 7}, .experts = 1, .chosen = 4, .elsewhere = 7},
      // No local expert has work.
      {.gate = {f32, 5, 7}, .experts = 1, .chosen = 1, .elsewhere = 9999},
      {.gate = {f16, 6, 8},
       .experts = 3,
       .chosen = 8,
       .elsewhere = 5,
       .interleaved = true,
       .biases = true,
       .slots = Slots::shuffled},
      {.gate = {bf16, 6, 8}, .experts = 2, .chosen = 3, .elsewhere = 3, .slots = Slots::one},
      {.gate = {uint4, 8, 32, {.group = 16, .act_order = true}}, .elsewhere = 9, .may_round = true},
      {.gate = {int8, 8, 16, {.group = 16}}, .experts = 2, .elsewhere = 2, .rounding = fixed},
  };
  for (const ExpertsCase& given : cases) {
    for (const int64_t tokens : kTokenCounts) {
      EXPECT_LT(error_of(tokens, given), kTolerance)
          << "case " << &given - cases << ", " << tokens << " tokens";
      EXPECT_LT(error_of({{0, tokens}}, {}, [&](StepCase& steps) { steps.mix(given); }), kTolerance)
          << "mix " << &given - cases << ", " << tokens << " tokens";
    }
  }
}

TEST_P(StepTable, CopyIsExact) {
  const auto add = [](StepCase& steps) {
    for (const RowKind rows : {RowKind::tokens, RowKind::outputs, RowKind::logits}) {
      steps.copy(1, {0, 1}, 1, 0, rows);
      steps.copy(70, {13, 50}, 37, 0, rows);
      steps.copy(17, {0, 17}, 300, 283, rows);
      steps.copy(40, {5, 8}, 19, 7, rows);
      steps.copy(0, {}, 33, 0, rows);
    }
  };
  for (const int64_t tokens : {1, 2, 7}) EXPECT_EQ(error_of({{0, tokens}}, {}, add), 0) << tokens;
  const auto on_no_rows = [](StepCase& steps) {
    steps.copy(4, {1, 3}, 8, 2, RowKind::outputs);
    steps.want_no_outputs();
  };
  EXPECT_EQ(error_of({{0, 3}}, {}, on_no_rows), 0);
}

TEST_P(StepTable, CopiesKeepTheirPlaceBetweenOtherOps) {
  const auto add = [](StepCase& steps) { steps.product_between_copies({Encoding::bf16, 50, 72}); };
  for (const int64_t tokens : kTokenCounts) {
    EXPECT_LT(error_of({{0, tokens}}, {72}, add), kTolerance) << tokens << " tokens";
  }
}

TEST_P(StepTable, MatmulsOfFewRowsAndColumns) {
  constexpr int64_t kMost = 48;
  for (int64_t rows = 1; rows <= kMost; ++rows) {
    const int64_t columns = kMost + 1 - rows;
    std::vector<Matrix> matrices = cut_matrices(rows, columns, rows % 2 == 0 ? 16 : columns);
    for (const Encoding encoding : kEncodings) matrices.push_back({encoding, rows, columns});
    for (const int64_t tokens : kTokenCounts) {
      for (const Matrix& matrix : matrices) {
        for (const bool may_round : {false, true}) {
          if (may_round && !is_quantized(matrix.encoding)) continue;
          EXPECT_LT(error_of(tokens, matrix, may_round), kTolerance)
              << describe(matrix, tokens, may_round);
        }
      }
    }
  }
}

TEST_P(StepTable, MatmulsWithShardedGroupSizes) {
  for (const int64_t group : kCutGroups) {
    // The widths give whole words of codes, a partial word, and more scales per row than the tuned
    // kernels hold.
    for (const int64_t columns : {2 * group + 24, 3 * group + 1, group * 2049 + 7}) {
      if (columns > 5000) continue;
      for (const Matrix& matrix : cut_matrices(5, columns, group)) {
        for (const int64_t tokens : kTokenCounts) {
          for (const bool may_round : {false, true}) {
            EXPECT_LT(error_of(tokens, matrix, may_round), kTolerance)
                << describe(matrix, tokens, may_round);
          }
        }
      }
    }
  }
}

TEST_P(StepTable, ExpertsWithShardedGroupSizes) {
  for (const int64_t group : kCutGroups) {
    for (const int64_t inner : {group + 8, 2 * group + 1, int64_t{1}, int64_t{3}}) {
      for (const Matrix& gate : cut_matrices(inner, group + 24, group)) {
        for (const int64_t tokens : kTokenCounts) {
          for (const bool may_round : {false, true}) {
            const ExpertsCase given{.gate = gate,
                                    .experts = 2,
                                    .chosen = 1,
                                    .interleaved = gate.encoding == Encoding::e2m1,
                                    .may_round = may_round};
            EXPECT_LT(error_of(tokens, given), kTolerance) << describe(gate, tokens, may_round);
          }
        }
      }
    }
  }
}

TEST_P(StepTable, AttentionWithOneKvHead) {
  const Runs calls[] = {{{300, 1}}, {{0, 13}, {21, 2}}};  // The first is split over the context.
  for (const int64_t queries : {1, 3, 7}) {
    for (const Runs& runs : calls) {
      const auto add = [&](StepCase& steps) {
        for (const KvEncoding encoding : kKvEncodings) {
          steps.attention({encoding, 1, 16}, queries, 0, false, {.sinks = queries == 3});
        }
        steps.attention({KvEncoding::f32, 1, 16}, queries, 8, true,
                        {.ring_pages = 1, .sinks = true});
      };
      EXPECT_LT(error_of(runs, {.head_dim = 16}, add), kTolerance)
          << queries << " queries, " << runs.size() << " sequences";
    }
  }
}

}  // namespace
}  // namespace shardfit::test
