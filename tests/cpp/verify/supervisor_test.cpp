// Tests faults that `SHARDFIT_FAULT` cannot inject: those that pass the known-answer tests, are
// intermittent, or persist when a link is staged through the host.

#include "verify/supervisor.h"

#include <gmock/gmock.h>

#include "api/files_source.h"
#include "base/faults.h"
#include "device/blocking.h"
#include "engine/scoring.h"
#include "support/tiny_model.h"
#include "verify/compare.h"

namespace shardfit::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

/// Lets a test alter a model's outputs while the model is placed on several devices.
class TamperedSource final : public ModelSource {
 public:
  explicit TamperedSource(const ModelFiles& files) : files_(files) {}

  const Reporter& reporter() const override { return files_.reporter(); }
  bool is_shared() const override { return false; }
  Plan plan(const PlacementOptions& options, const Workload& workload) override {
    return files_.plan(options, workload);
  }
  std::shared_ptr<const Graph> description(const Plan& plan) override {
    return files_.description(plan);
  }
  std::vector<File> open_shards() override { return files_.open_shards(); }
  RuntimeEnv rig(const Plan& plan) const { return files_.rig_for(plan, true); }

  std::unique_ptr<Runner> load(const Plan& plan, const RuntimeEnv& rig) override {
    ++loads;
    std::unique_ptr<Runner> runner = files_.load(plan, rig);
    if (plan.devices.size() == 1) return runner;
    return std::make_unique<Tampered>(std::move(runner), *this);
  }

  std::function<void(std::span<float>)> on_logits = [](auto /*logits*/) {};
  std::function<void(BlockOutput&)> on_block = [](BlockOutput& /*block*/) {};
  int loads = 0;

 private:
  struct Tampered final : Runner {
    Tampered(std::unique_ptr<Runner> runner, TamperedSource& owner)
        : real(std::move(runner)), source(owner) {}

    std::span<float> logits(int64_t output) override {
      const std::span<float> row = real->logits(output);
      source.on_logits(row);
      return row;
    }
    std::vector<BlockOutput> take_trace() override {
      std::vector<BlockOutput> trace = real->take_trace();
      std::ranges::for_each(trace, source.on_block);
      return trace;
    }
    const Graph& model() const override { return real->model(); }
    const RuntimeConfig& runtime_config() const override { return real->runtime_config(); }
    KvSlots& kv_slots() override { return real->kv_slots(); }
    void forward(std::span<const BatchToken> tokens) override { real->forward(tokens); }
    bool can_sample() const override { return false; }
    SampleResult sample(int64_t /*output*/, const Sampling& /*sampling*/,
                        std::span<const TokenId> /*penalized*/, double /*uniform*/) override {
      return {};
    }
    uint64_t scan_weights() override { return real->scan_weights(); }
    uint64_t disk_bytes() override { return real->disk_bytes(); }
    void check_weights() const override { real->check_weights(); }

    std::unique_ptr<Runner> real;
    TamperedSource& source;
  };

  FilesSource files_;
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
  Supervisor supervise() { return {source, plan, source.rig(plan), false}; }

  static std::vector<TokenId> best_tokens(Supervisor& supervisor) {
    const std::vector<TokenId> tokens = {3, 1, 4, 1, 5};
    LogitStream stream({supervisor}, tokens, 2);
    std::vector<TokenId> best(tokens.size());
    for (TokenId& token : best) token = stream.next().best;
    return best;
  }
  std::vector<TokenId> right_tokens() {
    Supervisor alone(source, files.plan({.context = 40, .activations = Activations::float32}),
                     source.rig(plan), true);
    return best_tokens(alone);
  }

  /// Corrupts the last block's output and the logits, as a broken kernel in that block would.
  void spoil_last_block(const std::function<void(std::span<float>)>& spoil) {
    source.on_logits = spoil;
    source.on_block = [spoil](BlockOutput& block) {
      if (block.module == "model.layers.3" && !block.values.empty()) spoil(block.values);
    };
  }

  TinyModel tiny{{.hidden = 16, .ffn = 32, .vocabulary = 60, .experts = 3}};
  std::vector<std::string> warnings;
  ModelFiles files{
      tiny.path(), "", {[this](std::string_view text) { warnings.emplace_back(text); }}};
  TamperedSource source{files};
  Plan plan = files.plan(options());
};

TEST_F(Supervised, AHealthyModelIsLoadedOnce) {
  Supervisor supervisor = supervise();
  best_tokens(supervisor);
  EXPECT_EQ(source.loads, 1);
  EXPECT_THAT(warnings, IsEmpty());
}

TEST_F(Supervised, TheProbeFindsFiniteNonsenseThatPassesTheKnownAnswers) {
  spoil_last_block([turn = 0](std::span<float> values) mutable {
    for (float& value : values) value = static_cast<float>(++turn % 7) - 3;
  });
  Supervisor supervisor = supervise();
  EXPECT_THAT(supervisor.recoveries(), ElementsAre(Recovery{miscompute("cpu:1")}));
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("at model.layers.3, on cpu:1")));
  EXPECT_EQ(best_tokens(supervisor), right_tokens());
}

TEST_F(Supervised, ADeviceIsBlamedForValuesThatAreFiniteOnTheCpuAlone) {
  Supervisor supervisor = supervise();
  spoil_last_block([](std::span<float> values) { values.back() = HUGE_VALF; });
  EXPECT_EQ(best_tokens(supervisor), right_tokens());
  EXPECT_THAT(supervisor.recoveries(), ElementsAre(Recovery{miscompute("cpu:1")}));
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("not finite in model.layers.3")));
}

TEST_F(Supervised, AFaultThatDoesNotComeAgainCostsNoDevice) {
  Supervisor supervisor = supervise();
  source.on_logits = [row = 0](std::span<float> logits) mutable {
    if (++row == 4) logits[0] = NAN;
  };
  EXPECT_EQ(best_tokens(supervisor), right_tokens());
  EXPECT_THAT(supervisor.recoveries(),
              ElementsAre(Recovery{miscompute("cpu:1"), Recovery::Action::reload}));
  EXPECT_EQ(supervisor.plan().devices.size(), 2);
}

TEST_F(Supervised, AFaultThatComesAgainRulesOutTheDevice) {
  Supervisor supervisor = supervise();
  source.on_logits = [row = 0](std::span<float> logits) mutable {
    if (++row % 3 == 0) logits[0] = NAN;
  };
  EXPECT_EQ(best_tokens(supervisor), right_tokens());
  EXPECT_THAT(supervisor.recoveries(), ElementsAre(testing::_, Recovery{miscompute("cpu:1")}));
}

TEST_F(Supervised, ADivergenceOfEveryDecodeStepIsNoNearTie) {
  source.on_block = [](BlockOutput& block) {
    if (block.module == "model.layers.2" && block.values.size() == 16) block.values[0] += 100;
  };
  EXPECT_THAT(compare(source, plan, source.rig(plan)).faults, ElementsAre(miscompute("cpu:1")));
}

TEST_F(Supervised, ALinkThatIsBadThroughTheHostTooCostsItsLaterEnd) {
  source.on_logits = [](auto /*logits*/) {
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
  EXPECT_EQ(best_tokens(supervisor), right_tokens());
  EXPECT_FALSE(supervisor.attempt(failing(miscompute("cpu:1"))));
}

TEST_F(Supervised, OneTokenThatTakesOtherExpertsIsNoDivergenceButTwoAre) {
  for (const int tokens : {1, 2}) {
    source.on_block = [&](BlockOutput& block) {
      if (block.module != "model.layers.2" || block.values.size() < size_t{20} * 16) return;
      for (int token = 0; token < tokens; ++token) block.values[size_t{16} * (10 + token)] += 100;
    };
    const Verification found = compare(source, plan, source.rig(plan));
    EXPECT_EQ(found.ok(), tokens == 1);
    EXPECT_EQ(found.tokens, tokens == 1 ? 10 : 30);
  }
}

/// Corrupts one all-reduce on rank 1 after `is_armed` is set.
struct Gremlin final : FaultInjector {
  struct Spoiling final : Communicator {
    void all_reduce(const Region& in, const Region& out) override {
      real->all_reduce(in, out);
      if (rank != 1 || !owner->strikes.exchange(false)) return;
      const float wrong = 3;
      upload_sync(*device, std::span(&wrong, 1), out);
    }
    void send(int to, const Region& region) override { real->send(to, region); }
    void receive(int from, const Region& region) override { real->receive(from, region); }

    std::unique_ptr<Communicator> real;
    Gremlin* owner = nullptr;
    Device* device = nullptr;
    int rank = 0;
  };

  std::unique_ptr<Communicator> wrap_communicator(std::unique_ptr<Communicator> link,
                                                  const RankContext& post) override {
    auto spoiling = std::make_unique<Spoiling>();
    spoiling->real = std::move(link);
    spoiling->owner = this;
    spoiling->device = &post.device;
    spoiling->rank = post.rank();
    return spoiling;
  }

  std::atomic<bool> strikes = false;
};

TEST_F(Supervised, OneCorruptedAllReduceIsFoundThoughPatternsPass) {
  const auto gremlin = std::make_shared<Gremlin>();
  RuntimeEnv rig = source.rig(plan);
  rig.fault_injector = gremlin;
  Supervisor supervisor(source, files.plan(options(2)), rig, false);
  gremlin->strikes = true;
  EXPECT_EQ(best_tokens(supervisor), right_tokens());
  ASSERT_EQ(supervisor.recoveries().size(), 1);
  EXPECT_EQ(supervisor.recoveries()[0].action, Recovery::Action::stage_through_host);
}

}  // namespace
}  // namespace shardfit::test
