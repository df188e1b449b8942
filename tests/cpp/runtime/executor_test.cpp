// Tests that the executor gives the same logits for every placement and batch.

#include <random>

#include "device/cpu/cpu_device.h"
#include "model/passes/quantize.h"
#include "runtime/executor_helpers.h"

namespace shardfit::test {
namespace {

/// Places the units at random on three devices, resident or streamed from disk. From round 10 on,
/// some units also store their weights or run prefill on another device.
Placement random_placement(const Graph& model, int round, std::mt19937& random) {
  Placement placement = one_device(model);
  placement.devices = {
      {{DeviceKind::reference, 0}}, {{DeviceKind::reference, 1}}, {{DeviceKind::cpu}}};
  for (UnitPlacement& unit_placement : placement.units) {
    unit_placement = {round < 4 ? 2 : static_cast<int>(random() % 3), random() % 2 == 0};
    const int other = static_cast<int>(unit_placement.device + 1 + random() % 2) % 3;
    if (round >= 10)
      (unit_placement.streamed || random() % 2 == 0 ? unit_placement.prefill_device
                                                    : unit_placement.storage_device) = other;
  }
  placement.config.least_prefill_tokens = 4;
  placement.config.chunk_tokens = 4 + random() % 30;
  placement.config.logit_rows = 1 + random() % placement.config.chunk_tokens;
  placement.config.piece_bytes = round == 5 ? 0 : 1000 + random() % 20'000;
  return placement;
}

TEST(Executor, EveryPlacementEqualsOneReferenceDevice) {
  std::mt19937 random(8);
  for (const bool tied : {false, true}) {
    TinyShape shape = kShape;
    shape.tied = tied;
    const TinyModel files(shape);
    const Graph models[] = {files.unfused(), files.fused()};
    const Logits expected =
        run(*load(files, models[0], one_device(models[0], DeviceKind::reference)), 30, 17);
    for (int round = 0; round < 20; ++round) {
      const Graph& model = models[round % 2];
      EXPECT_THAT(run(*load(files, model, random_placement(model, round, random)), 30, 17),
                  matches(expected))
          << "round " << round;
    }
  }
}

TEST(Executor, EveryPlacementOfQuantizedWeightsEqualsOneReferenceDevice) {
  std::mt19937 random(3);
  for (const auto& [scheme, group] :
       {std::pair("W4A16_ASYM", 16), {"FP8_BLOCK", 20}, {"NVFP4A16", 16}}) {
    const TinyModel files({.hidden = 32,
                           .ffn = 80,
                           .layers = 2,
                           .vocabulary = 90,
                           .tied = group == 20,
                           .biases = true});
    Graph model = files.fused();
    quantize_on_load(model, {scheme, scheme, group}, {});
    const Logits expected =
        run(*load(files, model, one_device(model, DeviceKind::reference)), 30, 17);
    for (int round = 5; round < 18; ++round) {
      Placement placement = random_placement(model, round, random);
      placement.config.piece_bytes /= 8;
      EXPECT_THAT(run(*load(files, model, placement), 30, 17), matches(expected))
          << scheme << ", round " << round;
    }
  }
}

TEST(Executor, ExpertsAndWindowsInEveryPlacementEqualOneReferenceDevice) {
  const TinyModel files({.hidden = 32,
                         .ffn = 48,
                         .layers = 3,
                         .vocabulary = 90,
                         .more_config = {{"sliding_window", 7}},
                         .experts = 6});
  std::mt19937 random(2);
  for (const char* scheme : {"", "W4A16_ASYM"}) {
    Graph model = files.fused();
    if (*scheme != 0) quantize_on_load(model, {scheme, "", 16}, {});
    const Placement plain = one_device(model, DeviceKind::reference);
    ASSERT_GT(ring_pages(model.states[0], plain.config), 0);
    const Logits expected = run(*load(files, model, plain), kContext, 17);
    for (int round = 2; round < 18; ++round) {
      Placement placement = random_placement(model, round, random);
      for (int device = 0; device < 3; ++device)
        placement.expert_caches.push_back(random() % 99'000);
      const auto executor = load(files, model, placement);
      for (const char* cache : {"cold", "warm"}) {
        EXPECT_THAT(run(*executor, kContext, 17), matches(expected))
            << scheme << ", round " << round << ", " << cache;
      }
    }
  }
}

TEST(Executor, ReadsAnExpertOnlyWhenItIsChosenAndNotCached) {
  const TinyModel files({.layers = 1, .vocabulary = 90, .experts = 16});
  const Graph model = files.fused();
  constexpr uint64_t kExpertBytes = sizeof(float) * 3 * 64 * 128;
  Placement placement = one_device(model);
  placement.units[2].streamed = true;
  placement.expert_caches = {5 * kExpertBytes};
  const auto executor = load(files, model, placement);
  EXPECT_EQ(executor->disk_bytes(), 0);
  for (int repeat = 0; repeat < 3; ++repeat) run(*executor, 1);
  EXPECT_EQ(executor->disk_bytes(), 2 * kExpertBytes);
  run(*executor, 24);
  EXPECT_LE(executor->disk_bytes(), 16 * kExpertBytes) << "a chunk reads each expert once";
}

TEST(Executor, DestroysTheCommunicatorBeforeItsDeviceIfAnArenaDoesNotFit) {
  // Only the device owns the pool, so the pool shows whether the device still exists.
  struct DeviceUser final : Communicator {
    explicit DeviceUser(std::weak_ptr<ThreadPool> watched) : pool(std::move(watched)) {}
    ~DeviceUser() override { EXPECT_FALSE(pool.expired()); }
    void all_reduce(const Region& /*in*/, const Region& /*out*/) override {}
    void send(int /*to*/, const Region& /*region*/) override {}
    void receive(int /*from*/, const Region& /*region*/) override {}

    std::weak_ptr<ThreadPool> pool;
  };
  const TinyModel files(kShape);
  const auto model = std::make_shared<Graph>(files.fused());
  Placement placement = one_device(*model);
  placement.config.chunk_tokens = int64_t{1} << 46;  // The arena exceeds the address space.
  auto pool = std::make_shared<ThreadPool>(1);
  auto communicator = std::make_unique<DeviceUser>(pool);
  std::vector<std::unique_ptr<Device>> devices;
  devices.push_back(make_cpu_device(cpu::choose_kernels({}), std::move(pool)));
  EXPECT_THROW(Executor(model, placement, std::move(devices), {}, {}, {}, std::move(communicator)),
               IoError);
}

TEST(ExpertCache, KeepsMostOfACycleThatDoesNotFitAndFollowsANewTopic) {
  ExpertCache cache(40, 10);
  const auto hits_in = [&](int64_t first, int64_t count) {
    int hits = 0;
    for (int64_t expert = first; expert < first + count; ++expert) {
      cache.count_use(expert);
      cache.slot_of(expert) == ExpertCache::kNone ? cache.admit(expert, ExpertCache::kNone)
                                                  : ++hits;
    }
    return hits;
  };
  for (int token = 0; token < 500; ++token) hits_in(0, 12);
  EXPECT_GE(hits_in(0, 12), 8);
  for (int token = 0; token < 300; ++token) hits_in(20, 10);
  EXPECT_EQ(hits_in(20, 10), 10);
}

TEST(ExpertPredictor, TrustsOnlyAFrequentSuccessorAndFollowsANewOne) {
  ExpertPredictor predictor(8, 16);
  const auto likely_after = [&](const std::vector<int32_t>& previous) {
    std::vector<int32_t> likely;
    for (int32_t expert = 0; expert < 16; ++expert) {
      if (predictor.is_likely(previous, expert)) likely.push_back(expert);
    }
    return likely;
  };
  const auto repeat = [&](int tokens, int32_t successor) {
    for (int32_t token = 0; token < tokens; ++token)
      predictor.learn(std::array{2, 3}, std::array{successor, token % 4});
  };
  repeat(3, 9);
  EXPECT_TRUE(likely_after({2}).empty());
  repeat(1000, 9);
  EXPECT_EQ(likely_after({1, 3}), std::vector{9});
  EXPECT_TRUE(likely_after({1}).empty());
  repeat(300, 12);
  EXPECT_EQ(likely_after({2}), std::vector{12});
}

TEST(Executor, MixedPrefillAndDecodeEqualEachSequenceAlone) {
  TinyShape shape = kShape;
  shape.biases = false;
  shape.more_config = {{"model_type", "mistral"}, {"sliding_window", 8}};
  const TinyModel files(shape);
  const Graph model = files.fused();
  for (const DeviceKind kind : {DeviceKind::cpu, DeviceKind::reference}) {
    const auto executor = load(files, model, one_device(model, kind));
    std::vector<Logits> batched(3);
    std::mt19937 random(9);
    for (int call = 0; call < 6; ++call) {
      std::vector<BatchToken> batch;
      std::vector<int64_t> added(3);
      for (size_t count = 1 + random() % 12; count > 0; --count) {
        const auto id = static_cast<SlotId>(std::min<size_t>(random() % 4, 2));
        batch.push_back(token_at(id, executor->kv_pool().length(id) + added[id]++, true, id));
      }
      executor->forward(batch);
      for (size_t i = 0; i < batch.size(); ++i) append_logits(*executor, i, batched[batch[i].slot]);
    }
    for (const int id : {0, 1, 2}) {
      EXPECT_THAT(run(*executor, std::ssize(batched[id]) / shape.vocabulary, 0, id),
                  matches(batched[id]));
    }
  }
}

TEST(Executor, ANamedOutputIsDeliveredInAnyPlacement) {
  const TinyModel files(kShape);
  const std::string name = "model.layers.1.mlp.down_proj";
  const auto output_of = [&](const Graph& model, const Placement& placement) {
    std::vector<BatchToken> tokens;
    for (int64_t position = 0; position < 5; ++position) tokens.push_back(token_at(0, position));
    std::vector<float> seen;
    load(files, model, placement)
        ->forward(tokens, {.take_output = [&](ActivationId /*id*/, std::span<const float> rows) {
                    seen.assign(rows.begin(), rows.end());
                  }});
    return seen;
  };
  Graph model = files.unfused();
  model.add_output(name);
  const std::vector<float> expected = output_of(model, one_device(model, DeviceKind::reference));
  EXPECT_EQ(expected.size(), 5 * kShape.hidden);
  fuse(model);
  Placement placement = one_device(model);
  placement.units[2].streamed = true;
  EXPECT_THAT(output_of(model, placement), matches(expected));
  EXPECT_THROW(files.fused().add_output(name), Error);
}

TEST(Executor, AShardTruncatedInMidRunIsAnErrorThatNamesIt) {
  for (const DeviceKind kind : {DeviceKind::cpu, DeviceKind::reference}) {
    const TinyModel files(kShape);
    const Graph model = files.fused();
    Placement placement = one_device(model, kind);
    placement.units[3].streamed = true;
    const auto executor = load(files, model, placement);
    run(*executor, 2);
    fs::resize_file(files.path() / "model.safetensors", 20'000);
    EXPECT_THAT(error_of<IoError>([&] { run(*executor, 2); }),
                testing::HasSubstr("model.safetensors was truncated"));
  }
}

TEST(Executor, RejectsInvalidTokensAndStaysUsable) {
  const TinyModel files(kShape);
  const Graph model = files.fused();
  const auto executor = load(files, model, one_device(model));
  for (const BatchToken& bad : {token_at(0, 2), token_at(3, 0), BatchToken{90, 0, 1}}) {
    EXPECT_THROW(executor->forward(std::vector{token_at(0, 0), bad}), Error);
    EXPECT_EQ(executor->kv_pool().length(0), 0);
  }
  EXPECT_THROW(run(*executor, kContext + 1), Error);
}

}  // namespace
}  // namespace shardfit::test
