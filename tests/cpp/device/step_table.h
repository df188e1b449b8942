// The fixture of the op test suite, which compares a device with `reference`.
#pragma once

#include <gtest/gtest.h>

#include <string>

#include "device/step_case.h"

namespace shardfit::test {

using Runs = std::vector<StepCase::Run>;
using AddOperations = std::function<void(StepCase&)>;

constexpr Encoding kEncodings[] = {Encoding::f32, Encoding::f16, Encoding::bf16};
constexpr KvEncoding kKvEncodings[] = {KvEncoding::f32, KvEncoding::bf16, KvEncoding::int8};
// This covers float sums of up to a few thousand terms, compared with sums in doubles.
constexpr double kTolerance = 2e-5;

/// The sizes that determine how much workspace a case needs.
struct StepSizes {
  int64_t widest_input = 1;
  int64_t head_dim = 2;
  int threads = 3;  ///< Three threads rarely divide the work evenly.
  std::optional<MoeShape> experts;
  std::optional<Matrix> rounded;  ///< The weight of a matmul that may quantize its input.
};

struct StepTarget {
  std::string name;
  std::function<double(const Runs&, const StepSizes&, const AddOperations&)> error_of;
};

/// Op tests at ragged sizes. Each test program instantiates the suite for its own devices.
class StepTable : public testing::TestWithParam<StepTarget> {
 protected:
  double error_of(const Runs& runs, const StepSizes& sizes, const AddOperations& add) {
    return GetParam().error_of(runs, sizes, add);
  }
  double error_of(int64_t tokens, const Matrix& weight, bool may_round) {
    return error_of({{0, tokens}}, {.widest_input = weight.columns, .rounded = weight},
                    [&](StepCase& steps) {
                      steps.linear(weight, Epilogue::add, true, RowKind::tokens, may_round);
                    });
  }
  double error_of(int64_t tokens, const ExpertsCase& given, int threads = 3) {
    const StepSizes sizes{.widest_input = std::max(given.gate.rows, given.gate.columns),
                          .threads = threads,
                          .experts = given.shape()};
    return error_of({{0, tokens}}, sizes, [&](StepCase& steps) { steps.experts(given); });
  }
};

inline void PrintTo(const StepTarget& target, std::ostream* out) {
  *out << target.name;
}

}  // namespace shardfit::test
