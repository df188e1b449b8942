// Tests quantized weights and activations on every instruction set that this CPU can run. Random
// cases are compared with `reference`, followed by edge cases that random data never contains.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "device/cpu/cpu_device.h"
#include "device/cpu/isa.h"
#include "device/quantized_cases.h"
#include "device/selftest/op_test.h"
#include "device/selftest/random_weight.h"
#include "quant/cpu_workspace.h"

namespace shardfit {
namespace {

using test::describe;

using Floats = std::vector<float>;
using Bytes = std::vector<std::byte>;

// These reach the kernels for one token, for a few tokens and for many.
constexpr int64_t kTokenCounts[] = {1, 3, cpu::kMaxGemvRows + 1};

/// Returns a weight in which every byte of codes is `code` and every scale is the float `scale`.
Bytes uniform_weight(const Matrix& matrix, uint8_t code, float scale) {
  Bytes packed(matrix.bytes(), std::byte{code});
  std::fill_n(reinterpret_cast<float*>(&packed[matrix.offset(Plane::scales)]),
              matrix.bytes(Plane::scales) / sizeof(float), scale);
  return packed;
}

class QuantizedOps : public testing::TestWithParam<const cpu::Kernels*> {
 protected:
  static constexpr int kThreads = 3;
  static constexpr double kTolerance = 2e-5;

  static uint64_t workspace_bytes(const Matrix& matrix, int64_t tokens, bool quantize_activations) {
    return kThreads * cpu::thread_workspace_bytes(tokens, matrix.columns, 2, 0) +
           tokens * cpu::staged_row_bytes(matrix, quantize_activations);
  }

  template <typename T>
  Region upload(const std::vector<T>& values) {
    const uint64_t bytes = values.size() * sizeof(T);
    const Region region{device_->allocate(bytes, 0), 0, bytes};
    device_->upload(std::as_bytes(std::span(values)), region);
    device_->record(Queue::compute).wait();
    return region;
  }

  Operand operand(const Floats& values, int64_t width) {
    return {upload(values), RowKind::tokens, width};
  }

  Floats run(const std::vector<Op>& ops, const Operand& out, uint64_t workspace) {
    Floats found(out.region.bytes / sizeof(float));
    const auto program = device_->prepare(ops, {.workspace = upload(Bytes(workspace))});
    device_->run(*program, {.tokens = std::ssize(found) / out.width});
    device_->download(out.region, std::as_writable_bytes(std::span(found)));
    device_->record(Queue::compute).wait();
    return found;
  }

  Floats multiply(const Matrix& matrix, const Bytes& packed, const Floats& in,
                  bool quantize_activations) {
    const int64_t tokens = std::ssize(in) / matrix.columns;
    const op::Linear linear{.in = operand(in, matrix.columns),
                            .weight = {upload(packed), matrix},
                            .out = operand(Floats(tokens * matrix.rows), matrix.rows),
                            .quantize_activations = quantize_activations};
    return run({linear}, linear.out, workspace_bytes(matrix, tokens, quantize_activations));
  }

  Floats fake_quant(const ActivationQuant& input_quant, const Floats& in) {
    const op::FakeQuant quant_op{.in = operand(in, std::ssize(in)),
                                 .params = input_quant,
                                 .out = operand(in, std::ssize(in))};
    return run({quant_op}, quant_op.out, 0);
  }

  template <typename Check>
  static void for_each_kernel(const Check& check) {
    for (const int64_t tokens : kTokenCounts) {
      for (const bool quantize_activations : {false, true}) check(tokens, quantize_activations);
    }
  }

  std::unique_ptr<Device> device_ =
      make_cpu_device(*GetParam(), std::make_shared<ThreadPool>(kThreads));
  std::minstd_rand random_;
};

TEST_P(QuantizedOps, Linear) {
  for (const Encoding encoding : test::kQuantized) {
    for (const Matrix& matrix : test::quantized_matrices(encoding)) {
      for_each_kernel([&](int64_t least, bool quantize_activations) {
        const int64_t tokens = least == 1 ? 1 : least + static_cast<int64_t>(random_() % 6);
        const auto i = random_();
        const auto add = [&](OpTest& ops) {
          ops.linear(matrix, static_cast<Epilogue>(i % 3), i % 2 == 0, RowKind::tokens,
                     quantize_activations);
        };
        EXPECT_LT(OpTest::error_on(
                      *device_,
                      {{{0, tokens}}, workspace_bytes(matrix, tokens, quantize_activations), add}),
                  kTolerance)
            << describe(matrix, tokens, quantize_activations);
      });
    }
  }
}

TEST_P(QuantizedOps, UnquantizedWeightsWithAQuantizedInput) {
  for (const Matrix& matrix : {Matrix{Encoding::bf16, 1, 1}, Matrix{Encoding::bf16, 37, 67},
                               Matrix{Encoding::bf16, 70, 600}}) {
    for (const int64_t tokens : {1, 13, 70}) {
      const auto add = [&](OpTest& ops) {
        ops.linear(matrix, Epilogue::silu_gate, true, RowKind::tokens, true);
      };
      EXPECT_LT(
          OpTest::error_on(*device_, {{{0, tokens}}, workspace_bytes(matrix, tokens, true), add}),
          kTolerance)
          << describe(matrix, tokens, true);
    }
  }
}

TEST_P(QuantizedOps, EveryFp8CodeIsExact) {
  const Matrix matrix{Encoding::e4m3, 256, 1, {}};
  Bytes packed = uniform_weight(matrix, 0, 1);
  for (int code = 0; code < 256; ++code) packed[code] = std::byte(code % 128 == 127 ? 0 : code);
  Floats expected(matrix.rows);
  decode_tile(matrix, packed.data(), {0, matrix.rows}, {0, 1}, expected.data());
  for_each_kernel([&](int64_t tokens, bool quantize_activations) {
    Floats found = multiply(matrix, packed, Floats(tokens, 1), quantize_activations);
    found.resize(expected.size());
    EXPECT_EQ(found, expected);
  });
}

TEST_P(QuantizedOps, ATokensResultDoesNotDependOnItsBatchOrTheThreads) {
  constexpr int64_t kTokens = 70;
  std::vector<Matrix> matrices = {{Encoding::bf16, 40, 600},
                                  {Encoding::uint4, 33, 128, {.group = 32}},
                                  {Encoding::uint4, 150, 2400, {.group = 128, .zero_points = true}},
                                  {Encoding::uint5, 150, 1664, {.group = 128}},
                                  {Encoding::int8, 150, 8400, {.group = 8400}}};
  for (const Encoding encoding : test::kQuantized) {
    for (const int index : {0, 2, 4, 10, 14}) {
      matrices.push_back(test::quantized_matrices(encoding)[index]);
    }
  }
  for (const Matrix& matrix : matrices) {
    if (!cpu::quantizes_input(matrix, true, GetParam()->extension == cpu::Extension::bf16))
      continue;
    const Bytes packed = random_weight(matrix, 1, random_);
    // The matrix with 128 columns gets more tokens than one pass takes.
    const int64_t tokens = matrix.columns == 128   ? 8 * kTokens
                           : matrix.columns > 1000 ? 5
                                                   : kTokens;
    const Floats in = random_floats(tokens * matrix.columns, 1, random_);
    device_ = make_cpu_device(*GetParam(), std::make_shared<ThreadPool>(kThreads));
    const Floats all = multiply(matrix, packed, in, true);
    device_ = make_cpu_device(*GetParam(), std::make_shared<ThreadPool>(1));
    for (const int64_t last : {1, 2, 5}) {
      if (matrix.encoding == Encoding::bf16 && last < 5) continue;  // These run in floats.
      EXPECT_EQ(multiply(matrix, packed, Floats(in.end() - last * matrix.columns, in.end()), true),
                Floats(all.end() - last * matrix.rows, all.end()))
          << describe(matrix, last, true);
    }
  }
}

TEST_P(QuantizedOps, AnOutlierDoesNotCoarsenItsSegment) {
  for (const Encoding encoding : {Encoding::uint4, Encoding::uint8}) {
    const Matrix matrix{encoding, 17, 128, {.group = 128}};
    const Bytes packed = random_weight(matrix, 1, random_);
    for (int64_t column = 0; column < matrix.columns; column += 9) {
      Floats in = random_floats(2 * matrix.columns, 1, random_);
      in[column] = column % 2 == 0 ? 100 : -100;
      const Floats exact = multiply(matrix, packed, in, false);
      for (const int64_t tokens : {1, 2}) {
        const Floats found = multiply(matrix, packed, Floats(&in[0], &in[0] + tokens * 128), true);
        // The bound is that of 128 inputs of at most 1, as in device/selftest/tolerances.cpp.
        for (int64_t row = 0; row < matrix.rows; ++row) {
          ASSERT_NEAR(found[row], exact[row], 4 * std::sqrt(128 / 3.0) / 254) << column;
        }
      }
    }
  }
}

TEST_P(QuantizedOps, MatmulsOfEveryKindShareOneWorkspace) {
  for (const int64_t tokens : {1, 5, 56}) {
    std::vector<Matrix> matrices;
    uint64_t workspace = 0;
    for (const Encoding encoding : test::kQuantized) {
      for (const int index : {0, 2}) {
        matrices.push_back(test::quantized_matrices(encoding)[index]);
        workspace = std::max(workspace, tokens * cpu::staged_row_bytes(matrices.back(), true));
      }
    }
    const auto add = [&](OpTest& ops) {
      int i = 0;
      for (const Matrix& matrix : matrices) {
        ops.linear(matrix, Epilogue::add, true, static_cast<RowKind>(i++ % 3), true);
      }
    };
    workspace += workspace_bytes(matrices.front(), tokens, false);
    EXPECT_LT(OpTest::error_on(*device_, {{{0, tokens}}, workspace, add}), kTolerance) << tokens;
  }
}

TEST_P(QuantizedOps, EmbedIsExact) {
  for (const Encoding encoding : test::kQuantized) {
    for (const Matrix& matrix : test::quantized_matrices(encoding)) {
      const auto add = [&](OpTest& ops) {
        ops.embed(matrix, false);
        ops.embed(matrix, true);
      };
      EXPECT_EQ(OpTest::error_on(*device_, {{{0, 5}}, 0, add}), 0) << describe(matrix, 5, false);
    }
  }
}

TEST_P(QuantizedOps, FakeQuantIsExact) {
  const auto add = [](OpTest& ops) {
    for (const ActivationQuant& input_quant : test::input_quant_configs()) {
      for (const int64_t width : {1, 128, 203}) ops.fake_quant(input_quant, width);
    }
  };
  EXPECT_EQ(OpTest::error_on(*device_, {{{0, 1}}, 0, add}), 0);
  EXPECT_EQ(OpTest::error_on(*device_, {{{0, 5}, {3, 1}, {9, 4}}, 0, add}), 0);
}

TEST_P(QuantizedOps, FakeQuantTiesToEvenAndKeepsNonFinite) {
  constexpr ActivationQuant kInt8{.codes = ActivationQuant::Codes::int8};
  EXPECT_EQ(fake_quant({}, {448, 17, 19, -1.06F, 0x1p-10F, 0x3p-10F}),
            (Floats{448, 16, 20, -1, 0, 0x1p-8F}));
  EXPECT_EQ(fake_quant(kInt8, {127.5, -127.5, 0.5, 1.5, -2.5}), (Floats{127, -128, 0, 2, -2}));
  for (const ActivationQuant& input_quant : {ActivationQuant(), kInt8}) {
    EXPECT_EQ(fake_quant(input_quant, Floats(20)), Floats(20));
    for (const float bad : {NAN, INFINITY, -INFINITY}) {
      Floats in(20, 1);
      in[2] = bad;
      EXPECT_FALSE(std::isfinite(fake_quant(input_quant, in)[2]));
    }
  }
}

TEST_P(QuantizedOps, ANegativeScaleTurnsTheLowestCodePositive) {
  const Matrix matrix{Encoding::uint4, 17, 128, {.group = 128}};
  for_each_kernel([&](int64_t tokens, bool quantize_activations) {
    Floats in(tokens * matrix.columns);
    for (int64_t token = 0; token < tokens; ++token) in[token * matrix.columns + token] = 1;
    for (const float found :
         multiply(matrix, uniform_weight(matrix, 0, -0.5F), in, quantize_activations)) {
      ASSERT_FLOAT_EQ(found, 4) << describe(matrix, tokens, quantize_activations);
    }
  });
}

TEST_P(QuantizedOps, TheLargestCodesAndInputsDoNotSaturate) {
  for (const Encoding encoding : test::kQuantized) {
    for (const uint8_t code : {0x00, 0x77, 0x7e, 0x80, 0xee, 0xff}) {
      if (encoding == Encoding::e4m3 && code == 0xff) continue;
      const Matrix matrix{encoding, 2, 1024, {.group = 1024}};
      const Bytes packed = uniform_weight(matrix, code, 1);
      Floats row(matrix.columns);
      decode_tile(matrix, packed.data(), {0, 1}, {0, matrix.columns}, row.data());
      const float sum = std::reduce(row.begin(), row.end());
      for_each_kernel([&](int64_t tokens, bool quantize_activations) {
        const float value = tokens == 3 ? -1 : 1;
        EXPECT_NEAR(
            multiply(matrix, packed, Floats(tokens * matrix.columns, value), quantize_activations)
                .back(),
            sum * value, kTolerance * 1024 * (1 << bits_of(encoding)))
            << describe(matrix, tokens, quantize_activations) << int{code};
      });
    }
  }
}

TEST_P(QuantizedOps, ANonFiniteInputAffectsOnlyItsOwnToken) {
  for (const Encoding encoding : test::kQuantized) {
    const Matrix matrix{encoding, 3, 80, {.group = 32}};
    const Bytes packed = random_weight(matrix, 1, random_);
    for_each_kernel([&](int64_t tokens, bool quantize_activations) {
      for (const float bad : {NAN, INFINITY, -INFINITY}) {
        Floats in(tokens * matrix.columns);  // Tokens of zeros must stay zero, too.
        in[random_() % matrix.columns] = bad;
        const Floats out = multiply(matrix, packed, in, quantize_activations);
        for (int64_t i = 0; i < std::ssize(out); ++i) {
          ASSERT_TRUE(i < matrix.rows ? !std::isfinite(out[i]) : out[i] == 0)
              << describe(matrix, tokens, quantize_activations);
        }
      }
    });
  }
}

TEST_P(QuantizedOps, NanScalesReachTheOutput) {
  for_each_kernel([&](int64_t tokens, bool quantize_activations) {
    const Floats in(tokens * 64, 1);
    for (const ScaleType type : {ScaleType::e4m3, ScaleType::e8m0}) {
      const Matrix fp4{Encoding::e2m1, 1, 64, {.type = type, .group = 32}};
      EXPECT_TRUE(std::isnan(
          multiply(fp4, Bytes(fp4.bytes(), std::byte{0xff}), in, quantize_activations)[0]));
    }
  });
}

// The outlier's weight is zero, so the only error left is the precision it costs other columns.
TEST_P(QuantizedOps, AnOutlierCoarsensOnlyItsNeighbours) {
  for (const Encoding encoding : {Encoding::uint4, Encoding::uint8}) {
    const Matrix matrix{encoding, 1, 256, {.group = 128}};
    const bool is_narrow = encoding == Encoding::uint4;
    Bytes packed = uniform_weight(matrix, is_narrow ? 0x99 : 0x81, 1);
    std::fill_n(packed.data(), 32 * bits_of(encoding) / 8, std::byte(is_narrow ? 0x88 : 0x80));
    for (const int64_t tokens : kTokenCounts) {
      Floats in = random_floats(tokens * matrix.columns, 1, random_);
      in[5] = 300;
      EXPECT_NEAR(multiply(matrix, packed, in, true)[0], std::reduce(&in[32], &in[255] + 1),
                  4 * std::sqrt(224.0) * 300 / 65534);
    }
  }
}

TEST_P(QuantizedOps, AnInputIsQuantizedAgainOnceItHasChanged) {
  const Matrix matrix{Encoding::uint4, 1, 64, {.group = 32}};
  const Operand in = operand(Floats(64, 1), 64);
  const Operand twos = operand(Floats(64, 2), 64);
  const Operand out = operand(Floats(3), 3);
  const auto make_linear = [&](int64_t column) {
    return op::Linear{.in = in,
                      .weight = {upload(uniform_weight(matrix, 0x99, 1)), matrix},
                      .first_column = column,
                      .out = out,
                      .quantize_activations = true};
  };
  const Floats found = run(
      {make_linear(0), make_linear(1), op::Binary{Epilogue::add, twos, twos, in}, make_linear(2)},
      out, workspace_bytes(matrix, 1, true));
  EXPECT_NEAR(found[0], 64, 1e-3);
  EXPECT_NEAR(found[1], 64, 1e-3);
  EXPECT_NEAR(found[2], 256, 1e-3);
}

INSTANTIATE_TEST_SUITE_P(Cpu, QuantizedOps, testing::ValuesIn(cpu::runnable_kernels()),
                         [](const auto& set) { return set.param->isa; });

}  // namespace
}  // namespace shardfit
