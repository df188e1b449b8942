// Tests a whole MoE layer on the CPU, for properties that tests of single ops cannot show.

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <numeric>

#include "device/cpu/cpu_device.h"
#include "device/cpu/isa.h"
#include "device/selftest/random_weight.h"
#include "quant/cpu_workspace.h"

namespace shardfit {
namespace {

using Floats = std::vector<float>;

constexpr int kThreads = 3;
constexpr int64_t kExperts = 4;
constexpr int64_t kTopK = 2;
constexpr int64_t kWidth = 96;
constexpr Matrix kSquare{Encoding::uint4, kWidth, kWidth, {.group = 32}};
constexpr Matrix kRouter{Encoding::uint4, kExperts, kWidth, {.group = 32}};

/// A router, a MoE FFN and its combine, followed by the router's matmul again. Both matmuls
/// quantize the layer's input into the memory that the experts use in between.
class Layer {
 public:
  Layer(const cpu::Kernels& kernels, int threads, int64_t tokens)
      : device_(make_cpu_device(kernels, std::make_shared<ThreadPool>(threads))),
        tokens_(tokens),
        slots_(allocate(kExperts * sizeof(int32_t))),
        combined_(operand(kWidth)),
        scores_(operand(kExperts)),
        scores_again_(operand(kExperts)) {
    const Operand in = operand(kWidth);
    const Weight router = stack(kRouter).at(0);
    const op::MoeFfn experts{.in = in,
                             .routed = operand(2 * kTopK),
                             .num_experts = kExperts,
                             .gate = {stack(kSquare)},
                             .up = op::MoeFfn::Projection{stack(kSquare)},
                             .down = {stack(kSquare)},
                             .slots = slots_,
                             .out = operand(kTopK * kWidth),
                             .quantize_activations = true};
    const uint64_t workspace = threads * cpu::thread_workspace_bytes(tokens, kWidth, 2, 0) +
                               cpu::moe_workspace_bytes(experts.shape(), tokens);
    program_ = device_->prepare(
        {op::Linear{.in = in, .weight = router, .out = scores_, .quantize_activations = true},
         op::Route{scores_, {kTopK}, experts.routed}, experts,
         op::MoeCombine{experts.out, experts.routed, combined_},
         op::Linear{
             .in = in, .weight = router, .out = scores_again_, .quantize_activations = true}},
        {.workspace = allocate(workspace)});
  }

  /// Runs the layer with only the experts in `present` loaded. Returns the combined output.
  Floats run(Range present) {
    const std::span slots(host_address<int32_t>(slots_), kExperts);
    std::ranges::fill(slots, -1);
    std::iota(slots.begin() + present.begin, slots.begin() + present.end, present.begin);
    device_->run(*program_, {.tokens = tokens_});
    device_->record(Queue::compute).wait();
    EXPECT_EQ(values_of(scores_again_), values_of(scores_));
    return values_of(combined_);
  }

 private:
  Region allocate(uint64_t bytes) { return {device_->allocate(bytes, 0), 0, bytes}; }

  Operand operand(int64_t width) {
    const Operand made{allocate(tokens_ * width * sizeof(float)), RowKind::tokens, width};
    std::ranges::copy(random_floats(tokens_ * width, 2, random_), host_row(made, 0));
    return made;
  }

  StackedWeight stack(const Matrix& matrix) {
    const uint64_t stride = round_up(matrix.bytes(), 64);
    const StackedWeight made{allocate(kExperts * stride), matrix, stride};
    for (int64_t slot = 0; slot < kExperts; ++slot) {
      std::ranges::copy(random_weight(matrix, 0.2F, random_), host_address(made.at(slot).region));
    }
    return made;
  }

  Floats values_of(const Operand& operand) const {
    return {host_row(operand, 0), host_row(operand, tokens_)};
  }

  std::unique_ptr<Device> device_;
  int64_t tokens_;
  std::minstd_rand random_;
  Region slots_;
  Operand combined_;
  Operand scores_;
  Operand scores_again_;
  std::unique_ptr<Program> program_;
};

TEST(CpuExperts, GiveTheSameBitsOneAtATimeAndOnAnyNumberOfThreads) {
  for (const cpu::Kernels* kernels : cpu::runnable_kernels()) {
    for (const int64_t tokens : {1, 2, 5, 60}) {
      const Floats expected = Layer(*kernels, 1, tokens).run({0, kExperts});
      EXPECT_EQ(Layer(*kernels, kThreads, tokens).run({0, kExperts}), expected) << tokens;

      Layer layer(*kernels, kThreads, tokens);
      EXPECT_NE(layer.run({}), expected) << tokens;
      for (int64_t expert = 0; expert < kExperts; ++expert) layer.run({expert, expert + 1});
      EXPECT_EQ(layer.run({}), expected) << tokens;
    }
  }
}

TEST(CpuExperts, OneTokenAndOneExpertLoadAllThreadsAlike) {
  static const cpu::Kernels& correct = *cpu::runnable_kernels().front();
  static std::atomic<int64_t> columns[kThreads];
  cpu::Kernels counting = correct;
  counting.linear = [](const op::Linear& linear, const cpu::WorkerContext& ctx) {
    if (ctx.columns) columns[ctx.worker.index()] += ctx.columns->size();
    correct.linear(linear, ctx);
  };
  Layer layer(counting, kThreads, 1);
  for (int64_t expert = 0; expert < kExperts; ++expert) layer.run({expert, expert + 1});
  for (std::atomic<int64_t>& done : columns) {
    EXPECT_EQ(done.exchange(0), kTopK * 3 * kWidth / kThreads);
  }
}

}  // namespace
}  // namespace shardfit
