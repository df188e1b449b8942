// Op tests for sharded models: remote embedding rows and experts, column copies, and the odd shapes
// that sharding produces.

#include "op_suite.h"
#include "quantized_cases.h"

namespace shardfit::test {
namespace {

using Slots = MoeTestConfig::Slots;

// These reach each matmul path: one token, a few tokens, and panels or cuBLAS.
constexpr int64_t kTokenCounts[] = {1, 3, 25};
constexpr int64_t kShardedGroupSizes[] = {1, 2, 8, 16, 48, 64};

/// Returns block FP8 that starts inside a block, MXFP4, NVFP4 and integer layouts.
std::vector<Matrix> sharded_matrices(int64_t rows, int64_t columns, int64_t group) {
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

TEST_P(OpSuite, EmbedGivesZerosForRemoteRows) {
  std::vector<Matrix> embeddings = sharded_matrices(0, 37, 16);
  for (const Encoding encoding : kEncodings) embeddings.push_back({encoding, 0, 37});
  embeddings.push_back({Encoding::uint4, 0, 40, {.group = 8, .act_order = true}});
  // The last range holds none of the requested rows.
  for (const Range local_rows : {Range{0, 4}, Range{4, 9}, Range{7, 8}, Range{100, 101}}) {
    const auto add = [&](OpTest& ops) {
      for (const Matrix& embedding : embeddings) {
        for (const bool gathered : {false, true}) {
          ops.embed(embedding, gathered, false, 2.5F, local_rows);
          ops.embed(embedding, gathered, true, 1, local_rows);
        }
      }
    };
    EXPECT_LT(error_of({{2, 9}}, {}, add), kTolerance) << local_rows.begin;
  }
}

TEST_P(OpSuite, RouteGivesLocalExpertIndices) {
  const auto add = [](OpTest& ops) {
    for (const bool renormalized : {true, false}) {
      ops.route(4, {4, renormalized, {1, 2}});
      ops.route(8, {2, renormalized, {0, 3}});
      ops.route(67, {5, renormalized, {30, 67}});
      ops.route(128, {40, renormalized, {43, 86}}, RowKind::outputs);
    }
  };
  EXPECT_LT(error_of({{0, 1}}, {}, add), kTolerance);
  EXPECT_LT(error_of({{0, 9}}, {}, add), kTolerance);
}

TEST_P(OpSuite, MoeSkipsRemoteExperts) {
  using enum Encoding;
  const ActivationQuant fixed{ActivationQuant::Codes::int8, ActivationQuant::Scope::fixed};
  const MoeTestConfig cases[] = {
      {.gate = {bf16, 9, 16}, .remote_experts = 5},
      {.gate = {f32, 5, 7}, .num_experts = 1, .top_k = 4, .remote_experts = 7},
      // No local expert has work.
      {.gate = {f32, 5, 7}, .num_experts = 1, .top_k = 1, .remote_experts = 9999},
      {.gate = {f16, 6, 8},
       .num_experts = 3,
       .top_k = 8,
       .remote_experts = 5,
       .interleaved = true,
       .biases = true,
       .slots = Slots::shuffled},
      {.gate = {bf16, 6, 8},
       .num_experts = 2,
       .top_k = 3,
       .remote_experts = 3,
       .slots = Slots::one},
      {.gate = {uint4, 8, 32, {.group = 16, .act_order = true}},
       .remote_experts = 9,
       .quantize_activations = true},
      {.gate = {int8, 8, 16, {.group = 16}},
       .num_experts = 2,
       .remote_experts = 2,
       .input_quant = fixed},
  };
  for (const MoeTestConfig& config : cases) {
    for (const int64_t tokens : kTokenCounts) {
      EXPECT_LT(error_of(tokens, config), kTolerance)
          << "case " << &config - cases << ", " << tokens << " tokens";
      EXPECT_LT(error_of({{0, tokens}}, {}, [&](OpTest& ops) { ops.moe_combine(config); }),
                kTolerance)
          << "mix " << &config - cases << ", " << tokens << " tokens";
    }
  }
}

TEST_P(OpSuite, CopyIsExact) {
  const auto add = [](OpTest& ops) {
    for (const RowKind rows : {RowKind::tokens, RowKind::outputs, RowKind::logits}) {
      ops.copy_columns(1, {0, 1}, 1, 0, rows);
      ops.copy_columns(70, {13, 50}, 37, 0, rows);
      ops.copy_columns(17, {0, 17}, 300, 283, rows);
      ops.copy_columns(40, {5, 8}, 19, 7, rows);
      ops.copy_columns(0, {}, 33, 0, rows);
    }
  };
  for (const int64_t tokens : {1, 2, 7}) EXPECT_EQ(error_of({{0, tokens}}, {}, add), 0) << tokens;
  const auto on_no_rows = [](OpTest& ops) {
    ops.copy_columns(4, {1, 3}, 8, 2, RowKind::outputs);
    ops.want_no_outputs();
  };
  EXPECT_EQ(error_of({{0, 3}}, {}, on_no_rows), 0);
}

TEST_P(OpSuite, CopiesKeepTheirPlaceBetweenOtherOps) {
  const auto add = [](OpTest& ops) { ops.linear_between_copies({Encoding::bf16, 50, 72}); };
  for (const int64_t tokens : kTokenCounts) {
    EXPECT_LT(error_of({{0, tokens}}, {72}, add), kTolerance) << tokens << " tokens";
  }
}

TEST_P(OpSuite, MatmulsOfFewRowsAndColumns) {
  constexpr int64_t kMost = 48;
  for (int64_t rows = 1; rows <= kMost; ++rows) {
    const int64_t columns = kMost + 1 - rows;
    std::vector<Matrix> matrices = sharded_matrices(rows, columns, rows % 2 == 0 ? 16 : columns);
    for (const Encoding encoding : kEncodings) matrices.push_back({encoding, rows, columns});
    for (const int64_t tokens : kTokenCounts) {
      for (const Matrix& matrix : matrices) {
        for (const bool quantize_activations : {false, true}) {
          if (quantize_activations && !is_quantized(matrix.encoding)) continue;
          EXPECT_LT(error_of(tokens, matrix, quantize_activations), kTolerance)
              << describe(matrix, tokens, quantize_activations);
        }
      }
    }
  }
}

TEST_P(OpSuite, MatmulsWithShardedGroupSizes) {
  for (const int64_t group : kShardedGroupSizes) {
    // The widths give whole words of codes, a partial word, and more scales per row than the tuned
    // kernels hold.
    for (const int64_t columns : {2 * group + 24, 3 * group + 1, group * 2049 + 7}) {
      if (columns > 5000) continue;
      for (const Matrix& matrix : sharded_matrices(5, columns, group)) {
        for (const int64_t tokens : kTokenCounts) {
          for (const bool quantize_activations : {false, true}) {
            EXPECT_LT(error_of(tokens, matrix, quantize_activations), kTolerance)
                << describe(matrix, tokens, quantize_activations);
          }
        }
      }
    }
  }
}

TEST_P(OpSuite, ExpertsWithShardedGroupSizes) {
  for (const int64_t group : kShardedGroupSizes) {
    for (const int64_t inner : {group + 8, 2 * group + 1, int64_t{1}, int64_t{3}}) {
      for (const Matrix& gate : sharded_matrices(inner, group + 24, group)) {
        for (const int64_t tokens : kTokenCounts) {
          for (const bool quantize_activations : {false, true}) {
            const MoeTestConfig config{.gate = gate,
                                       .num_experts = 2,
                                       .top_k = 1,
                                       .interleaved = gate.encoding == Encoding::e2m1,
                                       .quantize_activations = quantize_activations};
            EXPECT_LT(error_of(tokens, config), kTolerance)
                << describe(gate, tokens, quantize_activations);
          }
        }
      }
    }
  }
}

TEST_P(OpSuite, AttentionWithOneKvHead) {
  const SequenceSpans calls[] = {{{300, 1}},
                                 {{0, 13}, {21, 2}}};  // The first is split over the context.
  for (const int64_t queries : {1, 3, 7}) {
    for (const SequenceSpans& sequences : calls) {
      const auto add = [&](OpTest& ops) {
        for (const KvEncoding encoding : kKvEncodings) {
          ops.attention({encoding, 1, 16}, queries, 0, false, {.sinks = queries == 3});
        }
        ops.attention({KvEncoding::f32, 1, 16}, queries, 8, true, {.ring_pages = 1, .sinks = true});
      };
      EXPECT_LT(error_of(sequences, {.head_dim = 16}, add), kTolerance)
          << queries << " queries, " << sequences.size() << " sequences";
    }
  }
}

}  // namespace
}  // namespace shardfit::test
