// Op tests for the forward pass, run on every device.

#include "op_suite.h"

#include "quant/cpu_workspace.h"
#include "quantized_cases.h"

namespace shardfit::test {
namespace {

using Slots = MoeTestConfig::Slots;

constexpr NormParams kOnePlus{.epsilon = 1e-2F, .unit_offset = true};
constexpr NormParams kLayerNorm{.epsilon = 1e-2F, .is_layer_norm = true};
constexpr GluParams kClamped{.limit = 1.5F, .slope = 1.702F, .shift = 1};

TEST_P(OpSuite, Linear) {
  const std::pair<int64_t, int64_t> shapes[] = {{1, 1},   {3, 7},    {16, 32},
                                                {37, 67}, {130, 72}, {20, 1100}};
  int variant = 0;
  for (const int64_t tokens : {1, 2, 3, 4, 7, 24, 25, 26, 27, 28, 29, 54}) {
    for (const auto& shape : shapes) {
      const auto add = [&, first = variant++](OpTest& ops) {
        for (int i = 0; i < 3; ++i) {
          ops.linear({kEncodings[i], shape.first, shape.second},
                     static_cast<Epilogue>((first + i + tokens) % 4), (first + i) % 2 == 0,
                     static_cast<RowKind>((first / 2 + i) % 4 % 3));
        }
      };
      EXPECT_LT(error_of({{0, tokens}}, {shape.second}, add), kTolerance)
          << tokens << " tokens, " << shape.first << " by " << shape.second;
    }
  }
}

TEST_P(OpSuite, LinearOverSeveralPanelsAndSharedTokens) {
  const auto wide = [](OpTest& ops) {
    ops.linear({Encoding::bf16, 150, 2100}, Epilogue::add, true);
  };
  EXPECT_LT(error_of({{0, 25}}, {.widest_input = 2100, .threads = 1}, wide), kTolerance);
  const auto narrow = [](OpTest& ops) {
    ops.linear({Encoding::bf16, 5, 40}, Epilogue::silu_gate, true);
  };
  EXPECT_LT(error_of({{0, 77}}, {40}, narrow), kTolerance);
}

TEST_P(OpSuite, Attention) {
  struct Case {
    SequenceSpans sequences;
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
      {{{7000, 1}}, 2, 2, 2, 0},  // Split in several rounds.
      {{{70, 3}}, 1, 128, 4, 0},
      {{{9, 1}}, 1, 200, 9, 0},
      {{{20, 2}}, 1, cpu::kMaxHeadDim, 3, 0},
  };
  for (const Case& config : cases) {
    for (const KvEncoding encoding : kKvEncodings) {
      const auto add = [&](OpTest& ops) {
        ops.attention({encoding, config.heads, config.head_dim}, config.group, config.window);
      };
      EXPECT_LT(error_of(config.sequences, {.head_dim = config.head_dim}, add), kTolerance)
          << "case " << &config - cases << ", encoding " << static_cast<int>(encoding);
    }
  }
}

TEST_P(OpSuite, AttentionWithRingsCapsAndSinks) {
  struct Case {
    SequenceSpans sequences;
    int64_t heads, head_dim, group, window;
    AttentionExtras extras;
  };
  const Case cases[] = {
      {{{0, 7}, {20, 1}}, 2, 16, 2, 0, {.soft_cap = 3}},
      {{{0, 7}, {20, 1}}, 2, 18, 3, 0, {.sinks = true}},
      {{{700, 1}}, 2, 8, 2, 0, {.soft_cap = 50, .sinks = true}},  // Split over the context.
      {{{100, 1}}, 1, 16, 2, 16, {.ring_pages = 1}},
      {{{14, 5}}, 1, 8, 1, 16, {.ring_pages = 1}},  // One token at once.
      {{{0, 70}}, 1, 8, 2, 8, {.ring_pages = 1, .sinks = true}},
      {{{45, 30}, {3, 1}, {0, 41}}, 2, 8, 1, 20, {.ring_pages = 2, .soft_cap = 2}},
      {{{31, 1}, {32, 1}, {77, 1}, {0, 1}}, 1, 24, 3, 20, {.ring_pages = 3}},
      {{{1000, 9}}, 1, 8, 1, 300, {.ring_pages = 19, .sinks = true}},  // Each slice is split.
      {{{0, 37}, {300, 1}}, 2, 96, 3, 0, {.quantize_activations = true}},
      {{{600, 2}}, 1, 64, 2, 300, {.ring_pages = 20, .sinks = true, .quantize_activations = true}},
  };
  for (const Case& config : cases) {
    for (const KvEncoding encoding : kKvEncodings) {
      const auto add = [&](OpTest& ops) {
        ops.attention({encoding, config.heads, config.head_dim}, config.group, config.window, false,
                      config.extras);
      };
      EXPECT_LT(error_of(config.sequences, {.head_dim = config.head_dim}, add), kTolerance)
          << "case " << &config - cases << ", encoding " << static_cast<int>(encoding);
    }
  }
}

TEST_P(OpSuite, MlaAttention) {
  struct Case {
    SequenceSpans sequences;
    int64_t key_dim, latent, group;
    bool quantize_activations = false;
  };
  const Case cases[] = {
      {{{0, 1}}, 4, 2, 1},
      {{{5, 1}, {0, 5}, {30, 11}}, 26, 18, 3},
      {{{250, 13}}, 40, 32, 4},  // Over two spans.
      {{{700, 1}}, 24, 16, 5},   // Split over the context.
      {{{20, 2}}, cpu::kMaxKeyDim, cpu::kMaxHeadDim, 7},
      {{{0, 35}, {250, 13}, {700, 1}}, 64, 36, 5, true},
  };
  for (const Case& config : cases) {
    for (const KvEncoding encoding : kKvEncodings) {
      const auto add = [&](OpTest& ops) {
        ops.attention({encoding, 1, config.key_dim, config.latent}, config.group, 0, false,
                      {.quantize_activations = config.quantize_activations});
      };
      EXPECT_LT(error_of(config.sequences, {.head_dim = config.latent}, add), kTolerance)
          << "case " << &config - cases << ", encoding " << static_cast<int>(encoding);
    }
  }
}

TEST_P(OpSuite, PerHeadMatmuls) {
  const Matrix matrices[] = {
      {Encoding::f32, 0, 3},
      {Encoding::bf16, 0, 150},
      {Encoding::e4m3, 0, 48, {.block_rows = 16, .group = 32}},
      {Encoding::uint4, 0, 160, {.group = 32, .zero_points = true}},
      {Encoding::uint4, 0, 64, {.group = 32, .act_order = true}},
  };
  const PerHeadRows layouts[] = {{7, {0, 5}}, {140, {9, 140}}, {0, {0, 4}}};
  for (const int64_t tokens : {1, 7, 13}) {
    for (const Matrix& matrix : matrices) {
      const auto add = [&](OpTest& ops) {
        for (PerHeadRows form : layouts) {
          ops.per_head_matmul(matrix, 2, form, form.period == 0);
          form.transposed = true;
          ops.per_head_matmul(matrix, 3, form, form.period == 7, RowKind::outputs);
        }
      };
      EXPECT_LT(error_of({{0, tokens}}, {matrix.columns}, add), kTolerance)
          << tokens << " tokens, matrix " << &matrix - matrices;
    }
  }
}

TEST_P(OpSuite, RecurrentOps) {
  const SequenceSpans calls[] = {{{0, 1}}, {{1, 1}, {0, 2}, {9, 1}}, {{0, 12}, {2, 27}, {40, 5}}};
  const DeltaNetShape shapes[] = {
      {1, 1, 1, 1}, {2, 4, 9, 27}, {1, 2, 128, 72}, {1, 1, DeltaNetShape::kMaxKeyDim, 9}};
  for (const SequenceSpans& sequences : calls) {
    const auto add = [&](OpTest& ops) {
      ops.causal_conv1d(Encoding::f32, 1, 2);
      ops.causal_conv1d(Encoding::bf16, 900, 4);
      ops.causal_conv1d(Encoding::f16, 37, DeltaNetShape::kMaxConvTaps);
      for (const DeltaNetShape& heads : shapes) ops.gated_delta_net(heads);
    };
    EXPECT_LT(error_of(sequences, {}, add), kTolerance) << "call " << &sequences - calls;
  }
}

TEST_P(OpSuite, RowwiseForwardOps) {
  for (const int64_t tokens : {1, 7}) {
    const auto add = [&](OpTest& ops) {
      ops.rowwise_forward_ops(2, 3);
      ops.rowwise_forward_ops(70, 8, RowKind::outputs);
      ops.rowwise_forward_ops(258, 1);
    };
    EXPECT_LT(error_of({{0, tokens}}, {}, add), kTolerance) << tokens;
  }
}

TEST_P(OpSuite, ExpertsWithGelu) {
  for (const int64_t tokens : {1, 30}) {
    EXPECT_LT(error_of(tokens, {.gate = {Encoding::bf16, 24, 40}, .gating = kGeluGlu}), kTolerance);
  }
}

TEST_P(OpSuite, SmallOps) {
  for (const int64_t tokens : {1, 2, 7}) {
    for (const int64_t width : {2, 16, 70, 258}) {
      const auto add = [&](OpTest& ops) {
        for (const Encoding encoding : kEncodings) {
          ops.embed({encoding, 0, width + 1}, false);
          ops.embed({encoding, 0, width}, true);
          ops.norm(encoding, width + 1, 1);
          ops.norm(encoding, width, 3);
        }
        ops.rope(width, 3);
        ops.binary(Epilogue::add, width);
        ops.binary(Epilogue::silu_gate, width + 1);
        ops.gather_rows(width);
      };
      EXPECT_LT(error_of({{0, tokens}}, {}, add), kTolerance) << tokens << " by " << width;
    }
  }
}

TEST_P(OpSuite, VariantsOfSmallOps) {
  for (const int64_t tokens : {1, 6}) {
    for (const int64_t width : {4, 70, 258}) {
      const auto add = [&](OpTest& ops) {
        for (const Encoding encoding : kEncodings) {
          ops.embed({encoding, 0, width + 1}, false, true);
          ops.embed({encoding, 0, width}, encoding == Encoding::f16, false, 2.5F);
          ops.norm(encoding, width, 3, kOnePlus, encoding == Encoding::f16);
          ops.norm(encoding, width + 1, 1, kLayerNorm, encoding != Encoding::f16);
        }
        ops.embed({Encoding::uint4, 0, width, {.group = 32}}, false, true, 2.5F);
        ops.rope(width, 3, 2);
        ops.rope(width + 1, 2, width - 1);
        ops.binary(Epilogue::gelu_gate, width + 1);
        for (const RowKind rows : {RowKind::tokens, RowKind::outputs, RowKind::logits}) {
          ops.unary({UnaryOp::Kind::gelu}, width + 1, rows);
          ops.unary({UnaryOp::Kind::soft_cap, 30}, width + 1, rows);
          ops.unary({UnaryOp::Kind::scale, 1.5F}, width + 1, rows);
        }
        ops.moe_combine({.gate = {.columns = width + 1}, .top_k = 1});
        ops.moe_combine({.gate = {.columns = width}, .top_k = 3, .rows = RowKind::outputs});
      };
      EXPECT_LT(error_of({{14, tokens}}, {}, add), kTolerance) << tokens << " by " << width;
    }
  }
}

TEST_P(OpSuite, Route) {
  const std::pair<int64_t, int64_t> sizes[] = {{1, 1},  {4, 4},   {8, 2},
                                               {67, 5}, {128, 8}, {512, 10}};
  for (const int64_t tokens : {1, 9}) {
    for (const auto& size : sizes) {
      const auto add = [&](OpTest& ops) {
        ops.route(size.first, {size.second, true});
        ops.route(size.first, {size.second, false}, RowKind::outputs);
      };
      EXPECT_LT(error_of({{0, tokens}}, {}, add), kTolerance) << tokens << " by " << size.first;
    }
  }
}

TEST_P(OpSuite, Experts) {
  using enum Encoding;
  const MoeTestConfig cases[] = {
      {.gate = {f32, 1, 1}, .num_experts = 1, .top_k = 1},
      {.gate = {bf16, 32, 16}},
      {.gate = {f16, 37, 19}, .biases = true, .slots = Slots::shuffled, .hot_expert = true},
      {.gate = {bf16, 70, 24},
       .interleaved = true,
       .biases = true,
       .gating = kClamped,
       .hot_expert = true},
      {.gate = {f32, 9, 67}, .num_experts = 3, .top_k = 3, .gating = kClamped, .slots = Slots::one},
      {.gate = {bf16, 7, 8}, .num_experts = 70, .top_k = 8, .slots = Slots::shuffled},
      {.gate = {f32, 11, 6}, .interleaved = true, .rows = RowKind::outputs},
      {.gate = {bf16, 16, 32, {.group = 32}}, .up_encoding = uint4, .quantize_activations = true},
  };
  for (const MoeTestConfig& config : cases) {
    for (const int64_t tokens : {1, 2, 27}) {
      EXPECT_LT(error_of(tokens, config), kTolerance)
          << "case " << &config - cases << ", " << tokens << " tokens";
    }
  }
  const MoeTestConfig wide{.gate = {bf16, 200, 136}, .num_experts = 2, .top_k = 1};
  EXPECT_LT(error_of(25, wide, 1), kTolerance);
  EXPECT_LT(error_of(1, wide, 7), kTolerance);
}

TEST_P(OpSuite, QuantizedExperts) {
  using enum ScaleType;
  const Scaling scalings[] = {
      {.type = e8m0, .group = 32},
      {.type = f16, .group = 16, .zero_points = true, .act_order = true},
      {.type = f32, .block_rows = 16, .group = 20, .has_global_scale = true},
  };
  int variant = 0;
  for (const Encoding encoding : kQuantized) {
    for (const Scaling& scaling : scalings) {
      for (const int64_t tokens : {1, 25}) {
        const int i = variant++ / 2;
        const MoeTestConfig config{
            .gate = {encoding, 32, scaling.has_global_scale ? 35 : 64, scaling},
            .num_experts = 4,
            .interleaved = i % 2 == 0,
            .biases = i % 4 < 2,
            .quantize_activations = i % 5 != 4,
            .slots = i % 4 == 1 ? Slots::shuffled : Slots::identity,
            .hot_expert = true};
        EXPECT_LT(error_of(tokens, config), kTolerance)
            << "case " << i << ", " << tokens << " tokens";
      }
    }
  }
}

TEST_P(OpSuite, ExpertsThatQuantizeTheirInputs) {
  int i = 0;
  for (const ActivationQuant& input_quant : input_quant_configs()) {
    if (input_quant.scope == ActivationQuant::Scope::sequence) continue;
    const bool is_int8 = input_quant.codes == ActivationQuant::Codes::int8;
    const MoeTestConfig config{
        .gate = {is_int8 ? Encoding::int8 : Encoding::e4m3, 35, 40, {.group = 40}},
        .num_experts = 4,
        .interleaved = i % 3 == 1,
        .input_quant = input_quant,
        .quantize_activations = is_int8 && i % 4 == 0,
        .slots = i % 2 == 0 ? Slots::shuffled : Slots::identity};
    for (const int64_t tokens : {1, 6}) {
      EXPECT_LT(error_of(tokens, config), kTolerance)
          << "case " << i << ", " << tokens << " tokens";
    }
    ++i;
  }
}

TEST_P(OpSuite, OpsOnNoRowsWriteNothing) {
  const MoeTestConfig config{.gate = {Encoding::bf16, 8, 8}, .rows = RowKind::outputs};
  const auto add = [&](OpTest& ops) {
    ops.route(5, {2}, RowKind::outputs);
    ops.moe_ffn(config);
    ops.moe_combine({.gate = {.columns = 8}, .top_k = 2, .rows = RowKind::outputs});
    ops.unary({}, 8, RowKind::outputs);
    ops.want_no_outputs();
  };
  EXPECT_EQ(error_of({{0, 3}}, {.widest_input = 8, .experts = config.shape()}, add), 0);
}

TEST_P(OpSuite, ChainsThatADeviceMayFuse) {
  for (const int64_t tokens : {1, 3, 8, 11}) {
    const auto add = [](OpTest& ops) {
      for (const Encoding encoding : kEncodings) {
        ops.norm_then_linears({encoding, 7, 1048}, true, false);
        ops.norm_then_linears({encoding, 7, 1048}, false, false);
        ops.norm_then_linears({encoding, 4, 37}, true, false);
      }
      ops.norm_then_linears({Encoding::bf16, 7, 72}, true, false, kOnePlus, false,
                            Epilogue::gelu_gate);
      ops.norm_then_linears({Encoding::f32, 7, 72}, false, false, kLayerNorm, true);
      ops.attention({KvEncoding::f32, 2, 22}, 3, 0, true);
      ops.attention({KvEncoding::f32, 1, 22}, 2, 12, true, {.ring_pages = 1, .unrotated = 6});
    };
    EXPECT_LT(error_of({{13, tokens}}, {1048, 22}, add), kTolerance) << tokens << " tokens";
  }
}

}  // namespace
}  // namespace shardfit::test
