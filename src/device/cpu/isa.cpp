#include "device/cpu/isa.h"

#include <hwy/targets.h>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/strings.h"
#include "device/cpu/cpu_device.h"
#include "device/selftest/op_test.h"
#include "quant/cpu_workspace.h"

namespace shardfit::cpu {
namespace {

// These sizes cover whole vectors plus a remainder on every instruction set.
constexpr int64_t kWidth = 36;
constexpr int64_t kHeadDim = 34;
constexpr double kTolerance = 1e-4;

constexpr Matrix quantized(Encoding encoding) {
  return {encoding, 9, 48, {.type = ScaleType::bf16, .group = 32}};
}

void add_self_test_ops(OpTest& test) {
  using enum Encoding;
  for (const Encoding encoding : {e4m3, e2m1, int8, uint8, uint6, uint5, uint4, uint3, uint2}) {
    test.linear(quantized(encoding), Epilogue::none, false);
    test.linear(quantized(encoding), Epilogue::none, false, RowKind::tokens, true);
  }
  test.linear({bf16, 9, kWidth}, Epilogue::none, false, RowKind::tokens, true);
  test.fake_quant({}, kWidth);
  // Each encoding tests a different variant of the op, which adds coverage at no cost.
  for (const Encoding encoding : {f32, f16, bf16}) {
    test.embed({encoding, 0, kWidth}, false, encoding == f32, encoding == f16 ? 2.5F : 1,
               {encoding == f32 ? 9 : 0, INT32_MAX});
    test.norm(encoding, kWidth, 1, {1e-2F, encoding == f16, encoding == f32}, encoding == f32);
    test.linear({encoding, 17, kWidth}, encoding == f16 ? Epilogue::gelu_gate : Epilogue::silu_gate,
                true);
    test.linear({encoding, 5, kWidth}, Epilogue::add, false, RowKind::logits);
  }
  test.attention({KvEncoding::f32, 1, kHeadDim}, 1, 0, false, {.soft_cap = 3, .sinks = true});
  test.attention({KvEncoding::bf16, 1, kHeadDim}, 1, 8, false, {.ring_pages = 1});
  test.attention({KvEncoding::int8, 1, kHeadDim}, 1, 0);
  test.attention({KvEncoding::bf16, 1, 32}, 1, 0, false, {.quantize_activations = true});
  test.rope(kHeadDim + 2, 1, 2);
  test.attention({KvEncoding::f32, 1, 4, 2}, 1, 0);
  test.causal_conv1d(Encoding::bf16, 17, 2);
  test.gated_delta_net({1, 1, 5, 17});
}

constexpr MoeTestConfig kMoeCases[] = {{.gate = {Encoding::f32, 17, 2}, .num_experts = 2},
                                       {.gate = {Encoding::f32, 17, 2},
                                        .num_experts = 2,
                                        .interleaved = true,
                                        .gating = {1.5F, 1.702F, 1}}};

// Adds the kernels that take the same path for any number of tokens, so one token tests them.
void add_single_token_ops(OpTest& test) {
  add_self_test_ops(test);
  test.binary(Epilogue::add, kWidth);
  test.rowwise_forward_ops(18, 2);
  for (const bool transposed : {false, true}) {
    test.per_head_matmul({Encoding::bf16, 0, 17}, 1, {0, {0, 17}, transposed});
  }
  test.unary({UnaryOp::Kind::gelu}, kWidth);
  test.unary({UnaryOp::Kind::soft_cap, 30}, kWidth);
  test.route(kWidth, {.top_k = 2, .renormalized = false});
  for (const MoeTestConfig& moe : kMoeCases) test.moe_ffn(moe);
  test.moe_combine(
      {.gate = {.columns = kWidth}, .num_experts = 2, .top_k = 3, .remote_experts = 1});
}

bool passes_self_test(const Kernels& kernels) {
  if (!passes_known_answer_tests(*make_cpu_device(kernels, std::make_shared<ThreadPool>(1)), 1)) {
    return false;
  }
  std::vector<float> scores(kWidth);
  scores[17] = 1;
  const double sum = kernels.exponentiate(scores, 1, 2, nullptr);
  return kernels.argmax(scores).index == 17 &&
         std::abs(sum - 1 - (kWidth - 1) * std::exp(-2.0)) < kTolerance;
}

bool has_extension(const Kernels& kernels) {
  if (kernels.extension == Extension::none) return true;
#if defined(__x86_64__)
  // These are EAX to EDX of the two subleaves of CPUID leaf 7.
  unsigned found[2][4] = {};
  for (const int leaf : {0, 1}) {
    __get_cpuid_count(7, leaf, &found[leaf][0], &found[leaf][1], &found[leaf][2], &found[leaf][3]);
  }
  if (kernels.highway_target == HWY_AVX2) return (found[1][0] & bit_AVXVNNI) != 0;
  return (found[0][2] & bit_AVX512VNNI) != 0 &&
         (kernels.extension == Extension::dot || (found[1][0] & bit_AVX512BF16) != 0);
#elif defined(__aarch64__)
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0 &&
         (kernels.extension == Extension::dot || (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0);
#else
  return false;
#endif
}

}  // namespace

bool passes_known_answer_tests(Device& device, int threads) {
  // Tests one token, and enough tokens for the panel kernels. The matmuls for logits have a row
  // count between the two.
  for (const int64_t tokens : {int64_t{1}, kMaxGemvRows + 1}) {
    const Matrix widest = quantized(Encoding::int8);
    uint64_t shared = tokens * staged_row_bytes(widest, true);
    for (const MoeTestConfig& moe : kMoeCases) {
      shared = std::max(shared, moe_workspace_bytes(moe.shape(), 1));
    }
    const uint64_t workspace =
        threads * thread_workspace_bytes(tokens, widest.columns, kHeadDim, 0) + shared;
    const OpTest::Setup setup{
        {{3, tokens}}, workspace, tokens == 1 ? add_single_token_ops : add_self_test_ops};
    if (OpTest::error_on(device, setup) >= kTolerance) return false;
  }
  return true;
}

std::vector<const Kernels*> runnable_kernels() {
  std::vector<const Kernels*> kernels = built_kernels();
  std::erase_if(kernels, [](const Kernels* set) {
    return (hwy::SupportedTargets() & set->highway_target) == 0 || !has_extension(*set);
  });
  return kernels;
}

const Kernels& first_passing(const std::vector<const Kernels*>& candidates,
                             const Reporter& reporter) {
  for (const Kernels* kernels : candidates) {
    if (passes_self_test(*kernels)) return *kernels;
    reporter.warn(fmt::format("the {} kernels give wrong answers on this CPU, and are not used",
                              kernels->isa));
  }
  fail<CheckError>("no instruction set gives right answers on this CPU");
}

const Kernels& choose_kernels(const Reporter& reporter) {
  const std::vector<const Kernels*> runnable = runnable_kernels();
  if (runnable.empty()) fail<Error>("this CPU has none of AVX-512, AVX2, SSE4 and NEON");
  const std::optional<std::string> forced = environment("SHARDFIT_ISA");
  if (!forced) return first_passing(runnable, reporter);

  std::vector<std::string> names;
  for (const Kernels* kernels : runnable) {
    if (kernels->isa == ascii_lower(*forced)) return first_passing({kernels}, reporter);
    names.emplace_back(kernels->isa);
  }
  fail("SHARDFIT_ISA is {}, but this CPU runs only {}", quote(*forced), join(names, ", "));
}

}  // namespace shardfit::cpu
