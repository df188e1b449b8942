// Compares each op on a GPU with the reference device, and tests kernel fusion.

#include "base/limits.h"
#include "device/checksums.h"
#include "device/cuda/fusion.h"
#include "device/cuda/self_test.h"
#include "device/op_suite.h"
#include "device/quantized_cases.h"
#include "device/shard_answers.h"
#include "gpus.h"
#include "quant/gpu_workspace.h"

namespace shardfit::test {
namespace {

double error_with(uint64_t workspace, const SequenceSpans& runs, const AddOperations& add) {
  return OpTest::error_on(*open_gpu(), {runs, workspace, add, true});
}

// Each of thousands of small cases copies its workspace, so none gets far more than it can use.
uint64_t usable_workspace(const SequenceSpans& runs, const OpTestSizes& sizes) {
  const int64_t tokens = runs.front().tokens;
  if (sizes.experts) return 32 * kKiB + 2 * gpu::moe_workspace_bytes(*sizes.experts, tokens);
  if (!sizes.quantized_weight) return UINT64_MAX;
  const Matrix& weight = *sizes.quantized_weight;
  return 32 * kKiB + 8 * (weight.rows + tokens) * (weight.columns + tokens);
}

OpTestTarget with_workspace(const char* name, uint64_t bytes) {
  return {name, [=](const SequenceSpans& runs, const OpTestSizes& sizes, const AddOperations& add) {
            return error_with(std::min(bytes, usable_workspace(runs, sizes)), runs, add);
          }};
}

// With little workspace, a tile has only a few rows. With none, neither cuBLAS nor split attention
// is used.
INSTANTIATE_TEST_SUITE_P(Cuda, OpSuite,
                         testing::Values(with_workspace("ample", 2 * kMiB),
                                         with_workspace("scant", 4 * kKiB)),
                         testing::PrintToStringParamName());

TEST(CudaSteps, DowncastInputsStayWithinTheirPrecision) {
  // Errors of half a step add up at random, over inputs of up to 2 and gates that multiply them.
  const std::pair<Encoding, double> precisions[] = {
      {Encoding::bf16, 0x1p-8}, {Encoding::f16, 0x1p-11}, {Encoding::f32, 0x1p-10}};
  for (const auto& pair : precisions) {
    const auto add = [&](OpTest& op_test) {
      op_test.norm_then_linears({pair.first, 21, 520}, false, true);
      op_test.norm_then_linears({pair.first, 9, 67}, true, true);
    };
    EXPECT_LT(error_with(kMiB, {{0, 13}}, add), 4 * pair.second);
    EXPECT_LT(error_with(kMiB, {{0, 8}}, add), kTolerance);
    EXPECT_LT(error_with(0, {{0, 13}}, add),
              pair.first == Encoding::f32 ? 4 * pair.second : kTolerance);
  }
}

TEST(CudaSteps, InputsPastTheRangeOfF16Survive) {
  constexpr int64_t kRows = 9;
  const auto device = open_gpu();
  std::vector<float> in(kRows * 8, 3e9F);
  std::fill_n(in.begin(), 8, 2e-12F);
  const op::Linear linear{
      .in = {filled(*device, in), RowKind::tokens, 8},
      .weight = {filled(*device, std::vector<uint16_t>(8, 0x3800)), {Encoding::f16, 1, 8}},
      .out = {filled(*device, std::vector<float>(kRows)), RowKind::tokens, 1},
      .quantize_activations = true};
  const auto program =
      device->prepare({linear}, {.workspace = filled(*device, std::vector<char>(kKiB))});
  device->run(*program, {kRows});
  const std::vector<float> out = floats_in(*device, linear.out.region);
  EXPECT_NEAR(out.front() / 8e-12, 1, 1e-3);
  EXPECT_NEAR(out.back() / 12e9, 1, 1e-3);
}

TEST(CudaSteps, QuantizedWeights) {
  int variant = 0;
  for (const Encoding encoding : kQuantized) {
    for (const Matrix& matrix : quantized_matrices(encoding)) {
      // Across the matrices, every encoding runs with every kernel.
      for (const int64_t tokens : {1 << ++variant % 4, 9}) {
        const auto add = [&](OpTest& op_test) {
          op_test.embed(matrix, variant % 2 == 0);
          op_test.linear(matrix, static_cast<Epilogue>(variant % 3), true,
                         static_cast<RowKind>(variant % 5 % 3));
          if (tokens == 9) op_test.linear(matrix, Epilogue::none, false, RowKind::tokens, true);
          if (matrix.rows < 20) op_test.norm_then_linears(matrix, variant % 2 == 0, false);
        };
        EXPECT_LT(error_with(40 * kKiB, {{0, tokens}}, add), kTolerance)
            << "variant " << variant << ", " << tokens << " tokens";
      }
    }
  }
}

TEST(CudaSteps, ExpertsWorkInThePlannedWorkspaceAndInThatOfOneToken) {
  using enum Encoding;
  const ActivationQuant fixed{ActivationQuant::Codes::int8, ActivationQuant::Scope::fixed, 0,
                              false};
  const MoeTestConfig cases[] = {
      {.gate = {bf16, 24, 40}, .biases = true},
      {.gate = {e2m1, 32, 64, {.type = ScaleType::e8m0, .group = 32}}, .interleaved = true},
      {.gate = {bf16, 16, 32, {.group = 16}}, .up_encoding = int8},
      {.gate = {int8, 16, 40, {.group = 8, .act_order = true}}, .input_quant = fixed},
  };
  for (MoeTestConfig given : cases) {
    given.slots = MoeTestConfig::Slots::shuffled;
    given.hot_expert = true;
    const auto add = [&](OpTest& op_test) { op_test.moe_ffn(given); };
    for (const int64_t tokens : {gpu::kMaxGemvRows, gpu::kMaxGemvRows + 1}) {
      for (const int64_t planned : {int64_t{1}, tokens}) {
        const uint64_t workspace = gpu::moe_workspace_bytes(given.shape(), planned);
        EXPECT_LT(error_with(workspace, {{0, tokens}}, add), kTolerance)
            << static_cast<int>(given.gate.encoding) << ", " << tokens << " in " << planned;
      }
    }
    EXPECT_THAT(error_of([&] {
                  error_with(0, {{0, 1}}, add);
                }),
                testing::HasSubstr("too small for the experts"));
  }
}

TEST(CudaSteps, FakeQuantIsExact) {
  const auto add = [](OpTest& op_test) {
    for (const ActivationQuant& quant : input_quant_configs()) {
      for (const int64_t width : {1, 203}) op_test.fake_quant(quant, width);
    }
  };
  EXPECT_EQ(error_with(0, {{0, 3}, {3, 1}, {9, 2}}, add), 0);
}

TEST(CudaSteps, ShardedOpsGiveKnownAnswers) {
  expect_known_shard_answers(*open_gpu());
}

TEST(CudaSteps, TheSelfTestNeedsNeitherWeightsNorACache) {
  EXPECT_STREQ(cuda::find_wrong_kernels(*open_gpu(), {.weights = {}}), nullptr);
  EXPECT_STREQ(cuda::find_wrong_kernels(
                   *open_gpu(), {.weights = {}, .routing = RouterParams{2, true, {64, 96}}}),
               nullptr);
}

TEST(CudaSteps, ChecksumsAreThoseOfTheHost) {
  expect_checksums_match_host(*open_gpu());
}

TEST(CudaFusion, KeepsWhatIsStillNeededAndWhatWouldBeOverwritten) {
  const auto value = [](uint64_t slot) { return Operand{{{}, slot * 64, 64}, RowKind::tokens, 8}; };
  const Weight weights{{}, {Encoding::bf16, 8, 8}};
  const op::Norm norm{value(0), {{}, {Encoding::bf16, 1, 8}}, {}, value(1)};
  const auto linear_to = [&](uint64_t to) {
    return op::Linear{.in = value(1), .weight = weights, .out = value(to)};
  };
  const op::Discard dead{norm.out.region};
  EXPECT_EQ(cuda::fuse({norm, linear_to(2), linear_to(3), dead}).size(), 1);
  EXPECT_EQ(cuda::fuse({norm, linear_to(2), linear_to(3)}).size(), 2);
  EXPECT_EQ(cuda::fuse({norm, linear_to(0), dead}).size(), 2);
  EXPECT_EQ(cuda::fuse({linear_to(2), linear_to(2)}).size(), 2);
}

}  // namespace
}  // namespace shardfit::test
