#include "device/cuda/self_test.h"

#include <algorithm>
#include <array>

#include "base/limits.h"
#include "quant/gpu_workspace.h"

namespace shardfit::cuda {
namespace {

constexpr double kExactTolerance = 1e-4;
constexpr double kRoundedTolerance = 3e-2;  // Several steps of bf16, or of an 8-bit KV cache.
constexpr uint64_t kWorkspace = 256 * kKiB;
constexpr int64_t kWide = 288;  // More than a warp loads at once.

bool matmuls_pass(Device& device, const KernelUse& use) {
  const auto add = [&](OpTest& op_test) {
    for (const Matrix& like : use.weights) {
      const auto shaped = [&](int64_t rows, int64_t columns) {
        return Matrix{like.encoding, rows, columns, like.scaling};
      };
      op_test.embed(shaped(0, kWide), false, false, 2, {2, 9});
      if (use.embeds_positions) op_test.embed(shaped(0, kWide), false, true);
      op_test.norm_then_linears(shaped(6, kWide), true, use.quantize_activations, use.norm,
                                use.norm_bias, use.gate);
      op_test.norm_then_linears(shaped(5, kWide), false, use.quantize_activations, use.norm,
                                use.norm_bias);
      op_test.linear(shaped(3, 35), Epilogue::add, true);
      if (!use.has_per_head_matmuls) continue;
      for (const bool transposed : {false, true}) {
        op_test.per_head_matmul(shaped(0, 40), 2, {5, {1, 4}, transposed});
      }
    }
    for (const ActivationQuant& quant : use.activation_quants) op_test.fake_quant(quant, kWide);
    for (const UnaryOp& unary_op : use.unary_ops) op_test.unary(unary_op, 20);
    op_test.norm(Encoding::bf16, 40, 2, use.norm, use.norm_bias);
    if (use.has_rowwise_ops) op_test.rowwise_forward_ops(34, 2);
    op_test.gather_rows(40);
    op_test.copy_columns(40, {3, 20}, 50, 7);
  };
  // Each row count that has its own GEMV kernel, and one that goes to cuBLAS.
  return std::ranges::all_of(std::array{1, 2, 4, 8, 9}, [&](int64_t tokens) {
    const double bound = use.quantize_activations && tokens > gpu::kMaxGemvRows ? kRoundedTolerance
                                                                                : kExactTolerance;
    return OpTest::error_on(device, {{{0, tokens}}, kWorkspace, add}) < bound;
  });
}

bool attention_passes(Device& device, const KvLayout& cache, const AttentionExtras& extras) {
  // A sliding window's ring has wrapped around, and has room for both new tokens.
  const int64_t ring_tokens = extras.ring_pages * kPageTokens;
  const OpTest::SequenceSpan run{std::max(gpu::kContextStep, ring_tokens + 3), 2};
  const auto add = [&](OpTest& op_test) {
    op_test.attention({cache.encoding, 1, cache.head_dim, cache.latent_dim}, 2,
                      std::max<int64_t>(0, ring_tokens - 1), true, extras);
    op_test.rope(cache.head_dim, 1, extras.unrotated);
  };
  // Without a workspace the context stays whole. With one it is split.
  return std::ranges::all_of(std::array{uint64_t{0}, kWorkspace}, [&](uint64_t workspace) {
    return OpTest::error_on(device, {{run}, workspace, add}) <
           (cache.encoding == KvEncoding::f32 ? kExactTolerance : kRoundedTolerance);
  });
}

bool moe_passes(Device& device, const KernelUse& use) {
  const auto add = [&](OpTest& op_test) {
    if (use.routing) {
      const int64_t top_k = use.routing->top_k;
      op_test.route(top_k + 40, {top_k, use.routing->renormalized, {5, top_k + 35}});
    }
    for (MoeTestConfig small : use.experts) {
      small.gate.rows = 8;
      small.gate.columns = 16;
      small.num_experts = 4;
      small.top_k = 2;
      small.remote_experts = 2;
      small.slots = MoeTestConfig::Slots::shuffled;
      small.hot_expert = true;
      op_test.moe_ffn(small);
    }
    op_test.moe_combine(
        {.gate = {.columns = 16}, .num_experts = 2, .top_k = 3, .remote_experts = 1});
  };
  // Two tokens are routed on the GPU. Nine are sorted on the host, and one expert uses cuBLAS.
  return std::ranges::all_of(std::array{2, 9}, [&](int64_t tokens) {
    return OpTest::error_on(device, {{{0, tokens}}, kWorkspace, add}) < kExactTolerance;
  });
}

bool delta_net_passes(Device& device, const DeltaNetShape& heads) {
  const auto add = [&](OpTest& op_test) {
    op_test.causal_conv1d(Encoding::bf16, 40, 4);
    op_test.gated_delta_net({1, 2, heads.key_dim, 9});
  };
  return OpTest::error_on(device, {{{0, 3}, {5, 2}}, 0, add}) < kExactTolerance;
}

bool sampling_passes(Device& device) {
  constexpr TokenId kCount = 1500;
  std::vector<float> scores(kCount, -20);
  scores[3] = 9;
  scores[700] = scores[1400] = 8;
  const Region row{device.allocate(kCount * sizeof(float), 0), 0, kCount * sizeof(float)};
  const Region workspace{device.allocate(kKiB, 0), 0, kKiB};
  device.upload(std::as_bytes(std::span(scores)), row);
  const TokenId penalized[] = {3};
  const SampleResult result = device.sampler()->sample(
      row, workspace, {.repetition_penalty = 2, .temperature = 1, .top_k = 2}, penalized, 0.75);
  return result.all_finite && result.token == 1400;
}

}  // namespace

const char* find_wrong_kernels(Device& device, const KernelUse& use) {
  if (!matmuls_pass(device, use)) return "matmuls";
  for (const KvLayout& cache : use.caches) {
    AttentionExtras extras = use.attention;
    extras.ring_pages = 0;
    if (!attention_passes(device, cache, extras)) return "attention";
    if (use.attention.ring_pages == 0) continue;
    extras.ring_pages = gpu::kContextStep / kPageTokens + 1;
    if (!attention_passes(device, cache, extras)) return "sliding-window attention";
  }
  if (use.delta && !delta_net_passes(device, *use.delta)) return "delta-net layers";
  if ((use.routing || !use.experts.empty()) && !moe_passes(device, use)) return "experts";
  return sampling_passes(device) ? nullptr : "sampling";
}

}  // namespace shardfit::cuda
