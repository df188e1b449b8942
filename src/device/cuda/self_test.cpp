#include "device/cuda/self_test.h"

#include "base/error.h"
#include "device/cuda/cuda_device.h"
#include "device/step_case.h"
#include "encoding/gpu_workspace.h"

namespace shardfit::cuda {
namespace {

constexpr double kExact = 1e-4;
constexpr double kRounded = 3e-2;  // Several steps of bf16, or of an 8-bit cache.
constexpr uint64_t kWorkspace = 256 * kKiB;
constexpr int64_t kWide = 288;  // More than a warp loads at once.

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

void check_kernels(const Gpu& gpu, const KernelUse& use) {
  const std::unique_ptr<Device> device = make_cuda_device(gpu, std::make_shared<ThreadPool>(1));
  const auto require = [&](bool sound, const char* kernels) {
    if (sound) return;
    fail<CheckError>(
        "cuda:{} gives wrong answers in its known-answer test of {}; leave it out of "
        "CUDA_VISIBLE_DEVICES",
        gpu.index, kernels);
  };
  const auto products = [&](StepCase& steps) {
    for (const Matrix& like : use.weights) {
      const auto shaped = [&](int64_t rows, int64_t columns) {
        return Matrix{like.encoding, rows, columns, like.scaling};
      };
      steps.embed(shaped(0, kWide), false);
      steps.normed_products(shaped(6, kWide), true, use.may_round);
      steps.normed_products(shaped(5, kWide), false, use.may_round);
      steps.linear(shaped(3, 35), Epilogue::add, true);
    }
    for (const InputRounding& rounding : use.roundings) steps.round(rounding, kWide);
    steps.norm(Encoding::bf16, 40, 2);
    steps.select(40);
  };
  // Each count of rows that has a kernel of its own, and one for cuBLAS.
  for (const int64_t tokens : {1, 2, 4, 8, 9}) {
    const double bound = use.may_round && tokens > gpu::kDirectRows ? kRounded : kExact;
    require(StepCase::error_on(*device, {{{0, tokens}}, kWorkspace, products}) < bound, "products");
  }
  for (const KvLayout& cache : use.caches) {
    const auto attention = [&](StepCase& steps) {
      steps.attention({cache.encoding, 1, cache.head_dim}, 2, 0, true);
    };
    for (const uint64_t workspace : {uint64_t{0}, kWorkspace}) {  // Whole contexts, then split.
      require(StepCase::error_on(*device, {{{gpu::kContextStep, 2}}, workspace, attention}) <
                  (cache.encoding == KvEncoding::f32 ? kExact : kRounded),
              "attention");
    }
  }
  require(picks_known_token(*device), "sampling");
}

}  // namespace shardfit::cuda
