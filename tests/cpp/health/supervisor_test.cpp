// Tests faults that `SHARDFIT_FAULT` cannot inject: those that pass the known-answer tests, are
// intermittent, or persist when a link is staged through the host.

#include "health/supervisor.h"

#include <gmock/gmock.h>

#include "api/files_loader.h"
#include "base/faults.h"
#include "device/blocking.h"
#include "engine/scoring.h"
#include "health/compare.h"
#include "support/tiny_model.h"

namespace shardfit::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

/// Lets a test alter a model's outputs while the model is placed on several devices.
class TamperedLoader final : public ModelLoader {
 public:
  explicit TamperedLoader(const ModelFiles& files) : files_(files) {}

  const Reporter& reporter() const override { return files_.reporter(); }
  bool is_multi_process() const override { return false; }
  ExecutionPlan plan(const PlacementOptions& options, const Workload& workload) override {
    return files_.plan(options, workload);
  }
  ExecutionPlan resolve(const Plan& report) override { return files_.resolve(report); }
  std::vector<File> open_shards() override { return files_.open_shards(); }
  RuntimeEnv env(const Plan& plan) const { return files_.runtime_env_for(plan, true); }

  std::unique_ptr<Runner> load(const ExecutionPlan& plan, const RuntimeEnv& env) override {
    ++loads;
    std::unique_ptr<Runner> runner = files_.load(plan, env);
    if (plan.report.devices.size() == 1) return runner;
    return std::make_unique<Tampered>(std::move(runner), *this);
  }

  std::function<void(std::span<float>)> on_logits = [](auto /*logits*/) {};
  std::function<void(BlockOutput&)> on_block = [](BlockOutput& /*block*/) {};
  int loads = 0;

 private:
  struct Tampered final : Runner {
    Tampered(std::unique_ptr<Runner> runner, TamperedLoader& owner)
        : real(std::move(runner)), loader(owner) {}

    std::span<float> logits(int64_t output) override {
      const std::span<float> row = real->logits(output);
      loader.on_logits(row);
      return row;
    }
    std::vector<BlockOutput> take_trace() override {
      std::vector<BlockOutput> trace = real->take_trace();
      std::ranges::for_each(trace, loader.on_block);
      return trace;
    }
    const Graph& model() const override { return real->model(); }
    const RuntimeConfig& runtime_config() const override { return real->runtime_config(); }
    KvPool& kv_pool() override { return real->kv_pool(); }
    void forward_with(WeightSet weights, std::span<const BatchToken> tokens) override {
      real->forward_with(weights, tokens);
    }
    void read_hidden_states(Range outputs, std::span<float> to) override {
      real->read_hidden_states(outputs, to);
    }
    bool can_sample() const override { return false; }
    SampleResult sample(int64_t /*output*/, const Sampling& /*sampling*/,
                        std::span<const TokenId> /*penalized*/, double /*uniform*/) override {
      return {};
    }
    uint64_t scan_weights() override { return real->scan_weights(); }
    uint64_t disk_bytes() override { return real->disk_bytes(); }
    void check_weights() const override { real->check_weights(); }

    std::unique_ptr<Runner> real;
    TamperedLoader& loader;
  };

  FilesLoader files_;
};

class Supervised : public testing::Test {
 protected:
  static PlacementOptions options(int tp = 1) {
    return {.devices = {"cpu:0", "cpu:1"},
            .device_map = tp == 1 ? "balanced" : "auto",
            .context = 40,
            .activations = Activations::float32,
            .threads = 2,
            .tp = tp};
  }
  Supervisor supervise() { return {loader, loader.resolve(plan), loader.env(plan), false}; }

  static std::vector<TokenId> best_tokens(Supervisor& supervisor) {
    const std::vector<TokenId> tokens = {3, 1, 4, 1, 5};
    LogitStream stream({supervisor}, tokens, 2);
    std::vector<TokenId> best(tokens.size());
    for (TokenId& token : best) token = stream.next().best;
    return best;
  }
  std::vector<TokenId> expected_tokens() {
    Supervisor alone(loader, loader.plan({.context = 40, .activations = Activations::float32}, {}),
                     loader.env(plan), true);
    return best_tokens(alone);
  }

  /// Corrupts the last block's output and the logits, as a broken kernel in that block would.
  void corrupt_last_block(const std::function<void(std::span<float>)>& corrupt) {
    loader.on_logits = corrupt;
    loader.on_block = [corrupt](BlockOutput& block) {
      if (block.module == "model.layers.3" && !block.values.empty()) corrupt(block.values);
    };
  }

  TinyModel tiny{{.hidden = 16, .ffn = 32, .vocabulary = 60, .experts = 3}};
  std::vector<std::string> warnings;
  ModelFiles files{
      tiny.path(), "", {[this](std::string_view text) { warnings.emplace_back(text); }}};
  TamperedLoader loader{files};
  Plan plan = files.plan(options());
};

TEST_F(Supervised, AHealthyModelIsLoadedOnce) {
  Supervisor supervisor = supervise();
  best_tokens(supervisor);
  EXPECT_EQ(loader.loads, 1);
  EXPECT_THAT(warnings, IsEmpty());
}

TEST_F(Supervised, TheProbeFindsFiniteNonsenseThatPassesTheKnownAnswers) {
  corrupt_last_block([turn = 0](std::span<float> values) mutable {
    for (float& value : values) value = static_cast<float>(++turn % 7) - 3;
  });
  Supervisor supervisor = supervise();
  EXPECT_THAT(supervisor.recoveries(), ElementsAre(Recovery{miscompute("cpu:1")}));
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("at model.layers.3, on cpu:1")));
  EXPECT_EQ(best_tokens(supervisor), expected_tokens());
}

TEST_F(Supervised, ADeviceIsBlamedForValuesThatAreFiniteOnTheCpuAlone) {
  Supervisor supervisor = supervise();
  corrupt_last_block([](std::span<float> values) { values.back() = HUGE_VALF; });
  EXPECT_EQ(best_tokens(supervisor), expected_tokens());
  EXPECT_THAT(supervisor.recoveries(), ElementsAre(Recovery{miscompute("cpu:1")}));
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("not finite in model.layers.3")));
}

TEST_F(Supervised, AFaultThatDoesNotComeAgainCostsNoDevice) {
  Supervisor supervisor = supervise();
  loader.on_logits = [row = 0](std::span<float> logits) mutable {
    if (++row == 4) logits[0] = NAN;
  };
  EXPECT_EQ(best_tokens(supervisor), expected_tokens());
  EXPECT_THAT(supervisor.recoveries(),
              ElementsAre(Recovery{miscompute("cpu:1"), Recovery::Action::reload}));
  EXPECT_EQ(supervisor.plan().devices.size(), 2);
}

TEST_F(Supervised, AFaultThatComesAgainRulesOutTheDevice) {
  Supervisor supervisor = supervise();
  loader.on_logits = [row = 0](std::span<float> logits) mutable {
    if (++row % 3 == 0) logits[0] = NAN;
  };
  EXPECT_EQ(best_tokens(supervisor), expected_tokens());
  EXPECT_THAT(supervisor.recoveries(), ElementsAre(testing::_, Recovery{miscompute("cpu:1")}));
}

TEST_F(Supervised, ADivergenceOfEveryDecodeStepIsNoNearTie) {
  loader.on_block = [](BlockOutput& block) {
    if (block.module == "model.layers.2" && block.values.size() == 16) block.values[0] += 100;
  };
  EXPECT_THAT(compare_with_cpu(loader, plan, loader.env(plan)).faults,
              ElementsAre(miscompute("cpu:1")));
}

TEST_F(Supervised, ALinkThatIsBadThroughTheHostTooCostsItsLaterEnd) {
  loader.on_logits = [](auto /*logits*/) {
    throw_fault_error("bad", {bad_link("cpu:1", "cpu:0")});
  };
  Supervisor supervisor = supervise();
  EXPECT_THAT(
      supervisor.recoveries(),
      ElementsAre(Recovery{bad_link("cpu:1", "cpu:0"), Recovery::Action::stage_through_host},
                  Recovery{bad_link("cpu:1", "cpu:0"), Recovery::Action::replan}));
  EXPECT_EQ(supervisor.plan().devices.front().name, "cpu:0");
}

TEST_F(Supervised, WorkIsRetriedOnceAndTheNextCallStartsAfresh) {
  Supervisor supervisor = supervise();
  const auto failing = [](const Fault& fault) {
    return [=] { throw_fault_error("bad", {fault}); };
  };
  EXPECT_FALSE(supervisor.attempt(failing(bad_link("cpu:0", "cpu:1"))));
  EXPECT_THAT(
      [&] { supervisor.attempt(failing(miscompute("cpu:1"))); },
      testing::Throws<FaultError>(testing::Property(
          &FaultError::faults, ElementsAre(bad_link("cpu:0", "cpu:1"), miscompute("cpu:1")))));
  EXPECT_EQ(best_tokens(supervisor), expected_tokens());
  EXPECT_FALSE(supervisor.attempt(failing(miscompute("cpu:1"))));
}

TEST_F(Supervised, OneTokenThatTakesOtherExpertsIsNoDivergenceButTwoAre) {
  for (const int tokens : {1, 2}) {
    loader.on_block = [&](BlockOutput& block) {
      if (block.module != "model.layers.2" || block.values.size() < size_t{20} * 16) return;
      for (int token = 0; token < tokens; ++token) block.values[size_t{16} * (10 + token)] += 100;
    };
    const Verification found = compare_with_cpu(loader, plan, loader.env(plan));
    EXPECT_EQ(found.ok(), tokens == 1);
    EXPECT_EQ(found.tokens, tokens == 1 ? 10 : 30);
  }
}

/// Corrupts one all-reduce on rank 1 after `is_armed` is set.
struct OneShotInjector final : FaultInjector {
  struct CorruptingCommunicator final : Communicator {
    void all_reduce(const Region& in, const Region& out) override {
      real->all_reduce(in, out);
      if (rank != 1 || !owner->is_armed.exchange(false)) return;
      const float wrong = 3;
      upload_sync(*device, std::span(&wrong, 1), out);
    }
    void send(int to, const Region& region) override { real->send(to, region); }
    void receive(int from, const Region& region) override { real->receive(from, region); }

    std::unique_ptr<Communicator> real;
    OneShotInjector* owner = nullptr;
    Device* device = nullptr;
    int rank = 0;
  };

  std::unique_ptr<Communicator> wrap_communicator(std::unique_ptr<Communicator> communicator,
                                                  const RankContext& context) override {
    auto corrupting = std::make_unique<CorruptingCommunicator>();
    corrupting->real = std::move(communicator);
    corrupting->owner = this;
    corrupting->device = &context.device;
    corrupting->rank = context.rank();
    return corrupting;
  }

  std::atomic<bool> is_armed = false;
};

TEST_F(Supervised, OneCorruptedAllReduceIsFoundThoughPatternsPass) {
  const auto injector = std::make_shared<OneShotInjector>();
  RuntimeEnv env = loader.env(plan);
  env.fault_injector = injector;
  Supervisor supervisor(loader, loader.plan(options(2), {}), env, false);
  injector->is_armed = true;
  EXPECT_EQ(best_tokens(supervisor), expected_tokens());
  ASSERT_EQ(supervisor.recoveries().size(), 1);
  EXPECT_EQ(supervisor.recoveries()[0].action, Recovery::Action::stage_through_host);
}

}  // namespace
}  // namespace shardfit::test
