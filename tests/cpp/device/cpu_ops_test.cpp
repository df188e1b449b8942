// Compares every instruction set that this CPU can run with `reference`.

#include <cmath>
#include <limits>

#include "device/cpu/cpu_device.h"
#include "device/cpu/isa.h"
#include "op_suite.h"
#include "quant/cpu_workspace.h"

namespace shardfit::test {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

std::vector<OpTestTarget> instruction_sets() {
  std::vector<OpTestTarget> targets;
  for (const cpu::Kernels* kernels : cpu::runnable_kernels()) {
    const auto error_of = [=](const SequenceSpans& sequences, const OpTestSizes& sizes,
                              const AddOperations& add) {
      int64_t tokens = 0;
      for (const OpTest::SequenceSpan& run : sequences) tokens += run.tokens;
      const auto device = make_cpu_device(*kernels, std::make_shared<ThreadPool>(sizes.threads));
      const uint64_t workspace =
          sizes.threads *
              cpu::thread_workspace_bytes(tokens, sizes.widest_input, sizes.head_dim, 4096) +
          (sizes.experts ? cpu::moe_workspace_bytes(*sizes.experts, tokens) : 0) +
          (sizes.quantized_weight ? tokens * cpu::staged_row_bytes(*sizes.quantized_weight, true)
                                  : 0);
      return OpTest::error_on(*device, {sequences, workspace, add});
    };
    targets.push_back({kernels->isa, error_of});
  }
  return targets;
}

INSTANTIATE_TEST_SUITE_P(Cpu, OpSuite, testing::ValuesIn(instruction_sets()),
                         testing::PrintToStringParamName());

using RowOfLogits = testing::TestWithParam<const cpu::Kernels*>;

TEST_P(RowOfLogits, ArgMaxFindsTheFirstMaximumAndDetectsNonFinite) {
  for (const int64_t count : {1, 5, 16, 67}) {
    for (int64_t at = 0; at < count; ++at) {
      std::vector<float> scores(count, -3);
      scores[at] = scores.back() = 2;
      EXPECT_EQ(GetParam()->argmax(scores).index, at);
      EXPECT_TRUE(GetParam()->argmax(scores).all_finite);
      for (const float bad : {std::nanf(""), kInfinity, -kInfinity}) {
        scores[at] = bad;
        EXPECT_FALSE(GetParam()->argmax(scores).all_finite);
      }
    }
  }
}

TEST_P(RowOfLogits, ExponentialIsAccurateAndKeepsNan) {
  std::vector<float> scores(1601);
  for (size_t i = 0; i < scores.size(); ++i) scores[i] = 0.1F * static_cast<float>(i) - 79;
  std::vector<float> weights(scores.size());
  const double sum = GetParam()->exponentiate(scores, 0, 1, weights.data());
  double expected = 0;
  for (size_t i = 0; i < scores.size(); ++i) {
    expected += std::exp(double{scores[i]});
    ASSERT_NEAR(weights[i] / std::exp(double{scores[i]}), 1, 3e-7) << scores[i];
  }
  EXPECT_NEAR(sum / expected, 1, 1e-6);
  scores[0] = -kInfinity;
  scores[1] = std::nanf("");
  EXPECT_TRUE(std::isnan(GetParam()->exponentiate(scores, 0, 1, weights.data())));
  EXPECT_EQ(weights[0], 0);
}

INSTANTIATE_TEST_SUITE_P(Cpu, RowOfLogits, testing::ValuesIn(cpu::runnable_kernels()),
                         [](const auto& set) { return set.param->isa; });

}  // namespace
}  // namespace shardfit::test
