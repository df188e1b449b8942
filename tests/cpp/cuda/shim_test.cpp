// Tests of the CUDA device that inspect the shim's counters or make its calls fail.

#include "base/limits.h"
#include "gpus.h"
#include "model/passes/quantize.h"
#include "shardfit/shardfit.h"
#include "shim/control.h"

namespace shardfit::test {
namespace {

using testing::HasSubstr;

class OnShim : public testing::Test {
 protected:
  void TearDown() override {
    EXPECT_EQ(shim::resources(), 0);
    shim::restart();
  }

  /// The embedding and the first block on GPU 0, and the rest in `rest`.
  Placement split(const UnitPlacement& rest) const {
    Placement placement = on_gpus(model, rest);
    placement.units[0] = placement.units[1] = {0};
    placement.config.piece_bytes = 8 * kKiB;
    return placement;
  }
  Logits expected() const { return prompt_and_answer(*load(files, model, on_gpus(model, {2}))); }

  TinyModel files{kShape};
  Graph model = files.fused();
};

TEST_F(OnShim, GpusCopyDirectlyOrThroughTheHost) {
  for (const bool direct : {true, false}) {
    shim::restart();
    shim::settings().refuses_peers = !direct;
    Placement placement = split({1});
    placement.units[3] = {0};
    EXPECT_THAT(prompt_and_answer(*load(files, model, placement)), matches(expected()));
    EXPECT_EQ(shim::counts().peer_copies, direct ? 3 * 4 : 0);
  }
}

TEST_F(OnShim, CopiesLargerThanTheStagingMemoryArriveWhole) {
  shim::settings().peer_access = false;
  std::string bytes(35 * kMiB + 3, ' ');
  for (size_t i = 0; i < bytes.size(); i += 4099) bytes[i] = static_cast<char>(i % 251);
  const ScratchFolder folder;
  const File file = File::open_to_read(folder.write("weights", bytes));
  const std::unique_ptr<Device> devices[] = {open_gpu(0), open_gpu(1)};
  const auto room = [&](Device& on) {
    return Region{on.allocate(bytes.size(), 0), 0, bytes.size()};
  };
  const Region from = room(*devices[0]);
  const Region to = room(*devices[1]);
  devices[0]->read(file, 0, from);
  devices[1]->await(Queue::copy, devices[0]->record(Queue::copy));
  devices[1]->copy(*devices[0], from, to);
  devices[1]->await(Queue::compute, devices[1]->record(Queue::copy));
  std::string found(bytes.size(), '?');
  devices[1]->download(to, std::as_writable_bytes(std::span(found)));
  devices[1]->record(Queue::compute).wait();
  EXPECT_TRUE(found == bytes);
}

TEST_F(OnShim, ADecodeStepIsAGraphAndOnlyItsTokenComesBack) {
  Model loaded(ModelFiles(files.path()),
               {.devices = {"cuda:0"}, .context = 40, .speculate = Speculate::off},
               {.checks = false});
  const auto counted = [&](int64_t new_tokens) {
    shim::counts() = {};
    loaded.generate(Input::token_ids({1}), {.max_new_tokens = new_tokens, .temperature = 1});
    return shim::counts();
  };
  // Six kernels a block, the embedding, two row gathers, the final norm, the LM head and sampling.
  EXPECT_EQ(counted(1).kernels, 6 * kShape.layers + 6);
  const shim::Counts later = counted(10);
  EXPECT_EQ(later.replays, 10 * 2);
  EXPECT_EQ(later.kernels, 10 * 2);
  EXPECT_EQ(later.downloaded_bytes, 10 * sizeof(SampleResult));
}

TEST_F(OnShim, AGraphReadsTheSlotsOfExpertsAtEachReplay) {
  const auto device = open_gpu();
  const auto value = [&](const std::vector<float>& row) {
    return Operand{filled(*device, row), RowKind::tokens, std::ssize(row)};
  };
  const auto numbers = [&](float first, float second) {
    const Region both = filled(*device, std::vector{first, second});
    return op::MoeFfn::Projection{{both, {Encoding::f32, 1, 1}, sizeof(float)}};
  };
  // So far from zero, SiLU changes nothing.
  const op::MoeFfn experts{.in = value({1}),
                           .routed = value({0, 0}),
                           .num_experts = 2,
                           .gate = numbers(50, 50),
                           .up = numbers(1, 1),
                           .down = numbers(2, 3),
                           .slots = filled(*device, std::vector<int32_t>(2)),
                           .out = value({0})};
  const op::MoeCombine moe_combine{experts.out, experts.routed, value({0})};
  const op::Binary sum{Epilogue::add, experts.in, moe_combine.out, value({0})};
  const auto program =
      device->prepare({op::Route{value({0, 1}), {1}, experts.routed}, experts, moe_combine, sum},
                      {.workspace = filled(*device, std::vector<char>(kKiB))});
  const auto result_with = [&](const std::vector<int32_t>& slots) {
    device->upload(std::as_bytes(std::span(slots)), experts.slots);
    device->run(*program, {1});
    return floats_in(*device, sum.out.region).front();
  };
  shim::counts() = {};
  EXPECT_EQ(result_with({0, 1}), 151);
  EXPECT_EQ(result_with({1, 0}), 101);
  EXPECT_EQ(result_with({1, -1}), 101);
  EXPECT_EQ(shim::counts().replays, 3);
}

// The scheme in which the experts are quantized, if any.
class MixtureOnShim : public OnShim, public testing::WithParamInterface<const char*> {};

TEST_P(MixtureOnShim, DecodesAsAGraphPrefillsWithBlasAndUsesOnlyKernelsThatWereTested) {
  const TinyModel moe_files(kMoeShape);
  Graph sparse = moe_files.unfused();
  if (*GetParam() != 0) quantize_on_load(sparse, {GetParam(), "", std::nullopt}, {});
  insert_fake_quant(sparse);
  fuse(sparse);
  Placement placement = on_gpus(sparse);
  placement.config.chunk_tokens = 30;
  placement.config.quantize_activations = true;
  placement.config.gpu_workspace = full_speed_gpu_workspace(sparse, placement.config);
  shim::counts() = {};
  const auto executor = load(moe_files, sparse, placement);
  const std::set<const void*> tested = shim::counts().kernel_functions;

  shim::counts().gemms = 0;
  run(*executor, 30, 30);
  // Five GEMMs a layer are outside the experts. With 60 (token, expert) pairs, some expert gets too
  // many rows for the GEMV kernel.
  EXPECT_GE(shim::counts().gemms, (5 + 3) * kMoeShape.layers);
  EXPECT_LE(shim::counts().gemms, (5 + 3 * kMoeShape.experts) * kMoeShape.layers);
  run(*executor, 1);
  EXPECT_THAT(shim::counts().kernel_functions, testing::ContainerEq(tested));

  shim::counts() = {};
  executor->forward(std::vector{token_at(0, 1)});
  EXPECT_EQ(shim::counts().replays, 2);  // Before and after the outputs are selected.
  EXPECT_EQ(shim::counts().kernels, 0);
  EXPECT_EQ(shim::counts().downloaded_bytes, 0);
}

INSTANTIATE_TEST_SUITE_P(Schemes, MixtureOnShim, testing::Values("", "MXFP4A16", "FP8_DYNAMIC"));

TEST_F(OnShim, AGpuHoldsExactlyWhatWasPlanned) {
  const Model loaded(ModelFiles(files.path()),
                     {.devices = {"0", "1"}, .device_map = "balanced", .context = 300},
                     {.checks = false});
  for (const int index : {0, 1}) {
    EXPECT_GT(loaded.plan().devices[index].weights_bytes, 0);
    EXPECT_EQ(shim::allocated_bytes(index), loaded.plan().devices[index].total_bytes());
  }
}

TEST_F(OnShim, OffloadedWeightsUploadWhileTheGpuComputesAndOnlyForTheirPhase) {
  const auto executor = load(files, model, split({.device = 2, .prefill_device = 0}));
  const uint64_t block = MemoryProfile(model, executor->runtime_config()).units[2].weights;
  shim::counts() = {};
  run(*executor, 20, 19);
  EXPECT_GT(shim::counts().uploaded_bytes, 2 * block);
  EXPECT_GT(shim::counts().overlapped_uploads, 0);
  shim::counts() = {};
  run(*executor, 1);
  EXPECT_LT(shim::counts().uploaded_bytes, kKiB);
}

TEST_F(OnShim, MemoryThatCannotBePinnedIsAWarningAndChangesNoResult) {
  shim::settings().can_pin = false;
  std::string warning;
  const auto executor = load(files, model, split({.device = 2, .prefill_device = 1}),
                             {.warn = [&](std::string_view text) { warning = text; }});
  EXPECT_THAT(prompt_and_answer(*executor), matches(expected()));
  EXPECT_THAT(warning, HasSubstr("would not pin the memory of cpu"));
}

TEST_F(OnShim, WrongKernelsStopALoad) {
  shim::settings().gemm_error = 0.5F;
  EXPECT_THAT(error_of<CheckError>([&] { load(files, model, on_gpus(model, {1})); }),
              HasSubstr("cuda:1 gives wrong answers"));
}

TEST_F(OnShim, ADefaultBudgetIsWhatTheDriverAndOtherProgramsLeave) {
  const auto planned = [&] { return ModelFiles(files.path()).plan({.devices = {"0"}}).devices[0]; };
  constexpr uint64_t kReserve = shim::kContextBytes + (8 + 256) * kMiB;  // cuBLAS, and the margin.
  EXPECT_EQ(planned().driver_reserve_bytes, kReserve);
  EXPECT_EQ(planned().budget_bytes, kGiB - kReserve);
  shim::settings().taken_by_others = 300 * kMiB;
  EXPECT_EQ(planned().budget_bytes, kGiB - kReserve - 300 * kMiB);
}

TEST_F(OnShim, EveryGpuThatWasTriedCountsOnTheHost) {
  const ModelFiles opened(files.path());
  EXPECT_EQ(
      opened.plan({}).host_overhead_bytes - opened.plan({.devices = {"0"}}).host_overhead_bytes,
      kHostBytesPerGpu);
}

TEST_F(OnShim, APlanWithoutAWorkspaceRunsWithAWarning) {
  std::string warning;
  const ModelFiles opened(files.path(), "",
                          {.warn = [&](std::string_view text) { warning = text; }});
  Plan plan = opened.plan({.devices = {"0"}, .context = 100});
  const auto answer = [&] {
    const Input prompt = Input::token_ids(std::vector<int32_t>(70, 3));
    return Model(opened, plan).generate(prompt, {.max_new_tokens = 3}).token_ids;
  };
  const std::vector<int32_t> with_workspace = answer();
  EXPECT_EQ(warning, "");
  plan.gpu_workspace_bytes = 0;
  EXPECT_EQ(answer(), with_workspace);
  EXPECT_THAT(warning, HasSubstr("plan again"));
}

TEST_F(OnShim, AnOldGpuIsPassedOverWithAWarningUnlessItIsNamed) {
  shim::settings().capability = 75;
  std::string warning;
  const ModelFiles opened(files.path(), "",
                          {.warn = [&](std::string_view text) { warning = text; }});
  EXPECT_EQ(opened.plan({}).devices.size(), 1);
  EXPECT_THAT(warning, HasSubstr("cuda:1 is not used: its compute capability is 7.5"));
  EXPECT_THAT(error_of([&] { opened.plan({.devices = {"0"}}); }), HasSubstr("need 8.0"));
}

TEST_F(OnShim, AShardTruncatedInMidRunIsAnErrorThatNamesIt) {
  const auto executor = load(files, model, split({.device = 1, .streamed = true}));
  fs::resize_file(files.path() / "model.safetensors", 20'000);
  EXPECT_THAT(error_of<IoError>([&] { run(*executor, 2); }), HasSubstr("was truncated"));
}

// A load and two forward calls that use every kind of CUDA call: both GPUs, weights streamed from
// the host, sorted experts, cuBLAS and a CUDA graph.
class EveryCall : public OnShim, public testing::WithParamInterface<bool> {
 protected:
  /// Returns the number of CUDA calls before the teardown, whose failures cannot be reported.
  int64_t load_and_run() {
    Placement placement = on_gpus(small, {0});
    placement.units[3] = placement.units[4] = {.device = 2, .prefill_device = 1};
    placement.config.piece_bytes = kMiB;
    std::vector<std::unique_ptr<Device>> devices(4);
    for (const int index : {0, 1}) devices[index] = open_gpu(index);
    devices[2] = make_reference_device();
    placement.devices[2].name.kind = DeviceKind::reference;
    Executor executor(std::make_shared<Graph>(small), placement, std::move(devices),
                      tiny.checkpoint().fetch(),
                      {.warn = [](std::string_view text) { throw CheckError(std::string(text)); }});
    prompt_and_answer(executor, 9, 1);
    executor.sample(0, {}, {}, 0);
    executor.scan_weights();
    return shim::counts().calls;
  }

  TinyModel tiny{{.hidden = 8,
                  .ffn = 4,
                  .layers = 2,
                  .heads = 2,
                  .kv_heads = 1,
                  .vocabulary = 90,
                  .experts = 2,
                  .top_k = 1}};
  Graph small = tiny.fused();
};

TEST_P(EveryCall, ThatFailsIsAnError) {
  const bool sticky = GetParam();
  const auto reset = [&] {
    shim::restart();
    shim::settings().peer_access = sticky;
  };
  reset();
  const int64_t calls = load_and_run();
  for (int64_t failing = 0; failing < calls; ++failing) {
    reset();
    shim::settings().calls_to_failure = failing;
    shim::settings().sticky = sticky;
    if (sticky) {
      ASSERT_THAT(error_of<DeviceLostError>([&] { load_and_run(); }),
                  HasSubstr("is lost: an illegal"))
          << "call " << failing;
    } else {
      ASSERT_THROW(load_and_run(), CheckError) << "call " << failing;
      ASSERT_EQ(shim::resources(), 0) << "call " << failing;
    }
  }
  shim::restart();
}

INSTANTIATE_TEST_SUITE_P(StickyOrNot, EveryCall, testing::Bool());

TEST(CudaPlugin, OneThatIsMissingOrOfAnotherVersionIsRefused) {
  EXPECT_THAT(cuda::open_driver("/no/such.so").why_unavailable(0), HasSubstr("/no/such.so"));
  EXPECT_THAT(cuda::open_driver("libm.so.6").why_unavailable(0),
              HasSubstr("shardfit_cuda_runtime"));
  EXPECT_EQ(shardfit_cuda_runtime("0"), nullptr);
}

}  // namespace
}  // namespace shardfit::test
