// One table of step cases at ragged sizes, on every instruction set that can run, against
// `reference`.

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "device/cpu/cpu_device.h"
#include "device/cpu/isa.h"
#include "device/step_case.h"
#include "encoding/cpu_workspace.h"

namespace shardfit {
namespace {

using Runs = std::vector<StepCase::Run>;

constexpr Encoding kEncodings[] = {Encoding::f32, Encoding::f16, Encoding::bf16};
constexpr float kInfinity = std::numeric_limits<float>::infinity();

class StepTable : public testing::TestWithParam<const cpu::Kernels*> {
 protected:
  /// Returns the error. Three threads share nothing evenly.
  double error_of(const Runs& runs, int64_t widest, int64_t head_dim,
                  const std::function<void(StepCase&)>& add_operations, int threads = 3) {
    int64_t tokens = 0;
    for (const StepCase::Run& run : runs) tokens += run.tokens;
    const auto device = make_cpu_device(*GetParam(), std::make_shared<ThreadPool>(threads));
    const uint64_t workspace =
        threads * cpu::thread_workspace_bytes(tokens, widest, head_dim, 4096);
    return StepCase::error_on(*device, {runs, workspace, add_operations});
  }

  // Sums of up to a few thousand floats, against sums in doubles.
  static constexpr double kTolerance = 2e-5;
};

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
      EXPECT_LT(error_of({{0, tokens}}, shape.second, 2, add), kTolerance)
          << tokens << " tokens, " << shape.first << " by " << shape.second;
    }
  }
}

TEST_P(StepTable, LinearOverSeveralPanelsAndSharedTokens) {
  const auto wide = [](StepCase& steps) {
    steps.linear({Encoding::bf16, 150, 2100}, Epilogue::add, true);
  };
  EXPECT_LT(error_of({{0, 25}}, 2100, 2, wide, 1), kTolerance);
  const auto narrow = [](StepCase& steps) {
    steps.linear({Encoding::bf16, 5, 40}, Epilogue::silu_gate, true);
  };
  EXPECT_LT(error_of({{0, 77}}, 40, 2, narrow), kTolerance);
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
      {{{20, 2}}, 1, cpu::kLargestHeadDim, 3, 0},
  };
  for (const Case& given : cases) {
    for (const KvEncoding encoding : {KvEncoding::f32, KvEncoding::bf16, KvEncoding::int8}) {
      const auto add = [&](StepCase& steps) {
        steps.attention({encoding, given.heads, given.head_dim}, given.group, given.window);
      };
      EXPECT_LT(error_of(given.runs, 1, given.head_dim, add), kTolerance)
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
      EXPECT_LT(error_of({{0, tokens}}, 1, 2, add), kTolerance) << tokens << " by " << width;
    }
  }
}

TEST_P(StepTable, PeakIsTheFirstLargestAndSeesWhatIsNotFinite) {
  for (const int64_t count : {1, 5, 16, 67}) {
    for (int64_t at = 0; at < count; ++at) {
      std::vector<float> scores(count, -3);
      scores[at] = scores.back() = 2;
      EXPECT_EQ(GetParam()->find_peak(scores).index, at);
      EXPECT_TRUE(GetParam()->find_peak(scores).all_finite);
      for (const float bad : {std::nanf(""), kInfinity, -kInfinity}) {
        scores[at] = bad;
        EXPECT_FALSE(GetParam()->find_peak(scores).all_finite);
      }
    }
  }
}

TEST_P(StepTable, ExponentialIsAccurateAndKeepsNan) {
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

INSTANTIATE_TEST_SUITE_P(Cpu, StepTable, testing::ValuesIn(cpu::runnable_kernels()),
                         [](const auto& set) { return set.param->isa; });

}  // namespace
}  // namespace shardfit
