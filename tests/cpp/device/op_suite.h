// The fixture of the op test suite, which compares a device with `reference`.
#pragma once

#include <gtest/gtest.h>

#include <string>

#include "device/selftest/op_test.h"

namespace shardfit::test {

using SequenceSpans = std::vector<OpTest::SequenceSpan>;
using AddOperations = std::function<void(OpTest&)>;

constexpr Encoding kEncodings[] = {Encoding::f32, Encoding::f16, Encoding::bf16};
constexpr KvEncoding kKvEncodings[] = {KvEncoding::f32, KvEncoding::bf16, KvEncoding::int8};
// This covers float sums of up to a few thousand terms, compared with sums in doubles.
constexpr double kTolerance = 2e-5;

/// The sizes that determine how much workspace a case needs.
struct OpTestSizes {
  int64_t widest_input = 1;
  int64_t head_dim = 2;
  int threads = 3;  ///< Three threads rarely divide the work evenly.
  std::optional<MoeShape> experts;
  std::optional<Matrix> quantized_weight;  ///< The weight of a matmul that may quantize its input.
};

struct OpTestTarget {
  std::string name;
  std::function<double(const SequenceSpans&, const OpTestSizes&, const AddOperations&)> error_of;
};

/// Op tests at ragged sizes. Each test program instantiates the suite for its own devices.
class OpSuite : public testing::TestWithParam<OpTestTarget> {
 protected:
  double error_of(const SequenceSpans& sequences, const OpTestSizes& sizes,
                  const AddOperations& add) {
    return GetParam().error_of(sequences, sizes, add);
  }
  double error_of(int64_t tokens, const Matrix& weight, bool quantize_activations) {
    return error_of({{0, tokens}}, {.widest_input = weight.columns, .quantized_weight = weight},
                    [&](OpTest& ops) {
                      ops.linear(weight, Epilogue::add, true, RowKind::tokens,
                                 quantize_activations);
                    });
  }
  double error_of(int64_t tokens, const MoeTestConfig& config, int threads = 3) {
    const OpTestSizes sizes{.widest_input = std::max(config.gate.rows, config.gate.columns),
                            .threads = threads,
                            .experts = config.shape()};
    return error_of({{0, tokens}}, sizes, [&](OpTest& ops) { ops.moe_ffn(config); });
  }
};

inline void PrintTo(const OpTestTarget& target, std::ostream* out) {
  *out << target.name;
}

}  // namespace shardfit::test
