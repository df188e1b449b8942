#include "device/cuda/self_test.h"

#include <algorithm>
#include <array>

#include "base/limits.h"
#include "quant/gpu_workspace.h"

namespace shardfit::cuda {
namespace {

constexpr double kExact = 1e-4;
constexpr double kRounded = 3e-2;  // Several steps of bf16, or of an 8-bit cache.
constexpr uint64_t kWorkspace = 256 * kKiB;
constexpr int64_t kWide = 288;  // More than a warp loads at once.

bool multiplies(Device& device, const KernelUse& use) {
  const auto add = [&](StepCase& steps) {
    for (const Matrix& like : use.weights) {
      const auto shaped = [&](int64_t rows, int64_t columns) {
        return Matrix{like.encoding, rows, columns, like.scaling};
      };
      steps.embed(shaped(0, kWide), false, false, 2, {2, 9});
      if (use.embeds_positions) steps.embed(shaped(0, kWide), false, true);
      steps.normed_products(shaped(6, kWide), true, use.may_round, use.norm, use.norm_bias,
                            use.gate);
      steps.normed_products(shaped(5, kWide), false, use.may_round, use.norm, use.norm_bias);
      steps.linear(shaped(3, 35), Epilogue::add, true);
      if (!use.has_head_products) continue;
      for (const bool transposed : {false, true}) {
        steps.head_product(shaped(0, 40), 2, {5, {1, 4}, transposed});
      }
    }
    for (const ActivationQuant& rounding : use.roundings) steps.round(rounding, kWide);
    for (const UnaryOp& activation : use.activations) steps.activate(activation, 20);
    steps.norm(Encoding::bf16, 40, 2, use.norm, use.norm_bias);
    if (use.has_rules) steps.forward_rules(34, 2);
    steps.select(40);
    steps.copy(40, {3, 20}, 50, 7);
  };
  // Each row count that has its own GEMV kernel, and one that goes to cuBLAS.
  return std::ranges::all_of(std::array{1, 2, 4, 8, 9}, [&](int64_t tokens) {
    const double bound = use.may_round && tokens > gpu::kMaxGemvRows ? kRounded : kExact;
    return StepCase::error_on(device, {{{0, tokens}}, kWorkspace, add}) < bound;
  });
}

bool attends(Device& device, const KvLayout& cache, const AttentionExtras& extras) {
  // A sliding window's ring has wrapped around, and has room for both new tokens.
  const int64_t ring_tokens = extras.ring_pages * kPageTokens;
  const StepCase::Run run{std::max(gpu::kContextStep, ring_tokens + 3), 2};
  const auto add = [&](StepCase& steps) {
    steps.attention({cache.encoding, 1, cache.head_dim, cache.latent_dim}, 2,
                    std::max<int64_t>(0, ring_tokens - 1), true, extras);
    steps.rope(cache.head_dim, 1, extras.unrotated);
  };
  // Without a workspace the context stays whole. With one it is split.
  return std::ranges::all_of(std::array{uint64_t{0}, kWorkspace}, [&](uint64_t workspace) {
    return StepCase::error_on(device, {{run}, workspace, add}) <
           (cache.encoding == KvEncoding::f32 ? kExact : kRounded);
  });
}

bool runs_experts(Device& device, const KernelUse& use) {
  const auto add = [&](StepCase& steps) {
    if (use.routing) {
      const int64_t chosen = use.routing->top_k;
      steps.route(chosen + 40, {chosen, use.routing->renormalized, {5, chosen + 35}});
    }
    for (ExpertsCase small : use.experts) {
      small.gate.rows = 8;
      small.gate.columns = 16;
      small.experts = 4;
      small.chosen = 2;
      small.elsewhere = 2;
      small.slots = ExpertsCase::Slots::shuffled;
      small.crowded = true;
      steps.experts(small);
    }
    steps.mix({.gate = {.columns = 16}, .experts = 2, .chosen = 3, .elsewhere = 1});
  };
  // Two tokens are routed on the GPU. Nine are sorted on the host, and one expert uses cuBLAS.
  return std::ranges::all_of(std::array{2, 9}, [&](int64_t tokens) {
    return StepCase::error_on(device, {{{0, tokens}}, kWorkspace, add}) < kExact;
  });
}

bool recurs(Device& device, const DeltaNetShape& heads) {
  const auto add = [&](StepCase& steps) {
    steps.convolve(Encoding::bf16, 40, 4);
    steps.delta({1, 2, heads.key_dim, 9});
  };
  return StepCase::error_on(device, {{{0, 3}, {5, 2}}, 0, add}) < kExact;
}

bool picks_known_token(Device& device) {
  constexpr TokenId kCount = 1500;
  std::vector<float> scores(kCount, -20);
  scores[3] = 9;
  scores[700] = scores[1400] = 8;
  const Region row{device.allocate(kCount * sizeof(float), 0), 0, kCount * sizeof(float)};
  const Region workspace{device.allocate(kKiB, 0), 0, kKiB};
  device.upload(std::as_bytes(std::span(scores)), row);
  const TokenId penalized[] = {3};
  const Pick picked = device.picker()->pick(
      row, workspace, {.repetition_penalty = 2, .temperature = 1, .top_k = 2}, penalized, 0.75);
  return picked.all_finite && picked.token == 1400;
}

}  // namespace

const char* wrong_kernels(Device& device, const KernelUse& use) {
  if (!multiplies(device, use)) return "products";
  for (const KvLayout& cache : use.caches) {
    AttentionExtras extras = use.attention;
    extras.ring_pages = 0;
    if (!attends(device, cache, extras)) return "attention";
    if (use.attention.ring_pages == 0) continue;
    extras.ring_pages = gpu::kContextStep / kPageTokens + 1;
    if (!attends(device, cache, extras)) return "attention in a window";
  }
  if (use.delta && !recurs(device, *use.delta)) return "delta-net layers";
  if ((use.routing || !use.experts.empty()) && !runs_experts(device, use)) return "experts";
  return picks_known_token(device) ? nullptr : "sampling";
}

}  // namespace shardfit::cuda
