#include "runtime/leader.h"

#include <thread>

#include "base/error.h"
#include "base/strings.h"
#include "base/warn_once.h"
#include "distributed/thread_transport.h"
#include "runtime/weight_loader.h"

namespace shardfit {
namespace {

/// The threads of the other ranks. They exit at the `end` command or after a failure.
struct Followers {
  Followers() = default;
  Followers(Followers&&) = default;
  Followers& operator=(Followers&&) = delete;
  ~Followers() {
    for (std::thread& thread : threads) thread.join();
  }

  std::vector<std::thread> threads;
};

class Leader final : public Runner {
 public:
  Leader(std::shared_ptr<const Graph> model, RankSetup setup, const Reporter& reporter,
         Followers followers = {})
      : followers_(std::move(followers)),
        model_(std::move(model)),
        transport_(setup.transport),
        fault_injector_(setup.env.fault_injector) {
    run_collective(*transport_, [&] {
      for (const RankPlacement& rank : setup.parallel_placement.ranks)
        logit_ranges_.push_back(rank.shard->logits);
      logits_.resize(model_->config.vocabulary);
      const Reporter once = deduplicate_warnings(reporter);
      local_rank_ = Rank::load(std::move(setup), once);
      kv_slots_.emplace(make_kv_slots(*model_, runtime_config()));
      for (const std::string& warnings : transport_->gather_text("")) {
        for (const std::string_view warning : split(warnings, '\n')) {
          if (!warning.empty()) once.warn(warning);
        }
      }
    });
  }

  Leader(const Leader&) = delete;
  Leader& operator=(const Leader&) = delete;
  ~Leader() override {
    try {
      broadcast_command({RankCommand::Kind::end});
    } catch (const Error&) {
      return;  // A failure has ended the other ranks already.
    }
  }

  const Graph& model() const override { return *model_; }
  const RuntimeConfig& runtime_config() const override {
    return local_rank_.executor->runtime_config();
  }
  KvSlots& kv_slots() override { return *kv_slots_; }

  void forward(std::span<const BatchToken> tokens) override {
    ForwardBatch& inputs =
        *run_collective(*transport_, [&] { return &local_rank_.executor->next_batch(); });
    // This is outside `run_collective`, so that invalid tokens do not end the other ranks.
    inputs.set(tokens, *kv_slots_);
    outputs_ = inputs.launch().outputs;
    run_collective(*transport_, [&] {
      broadcast_command({RankCommand::Kind::forward});
      inputs.broadcast(*transport_);
      local_rank_.executor->run_batch();
    });
  }

  std::span<float> logits(int64_t output) override {
    check_output_index(output, outputs_);
    run_collective(*transport_, [&] {
      broadcast_command({RankCommand::Kind::logits, output});
      const std::span<const float> own =
          local_rank_.executor->logits(output).first(logit_ranges_.front().size());
      std::ranges::copy(own, logits_.begin() + logit_ranges_.front().begin);
      for (int rank = 1; rank < transport_->size(); ++rank) {
        const auto part =
            std::span(logits_).subspan(logit_ranges_[rank].begin, logit_ranges_[rank].size());
        transport_->receive(rank, std::as_writable_bytes(part));
      }
      local_rank_.verify();
      transport_->check();
    });
    return logits_;
  }

  bool can_sample() const override { return false; }
  SampleResult sample(int64_t /*output*/, const Sampling& /*sampling*/,
                      std::span<const TokenId> /*penalized*/, double /*uniform*/) override {
    fail<Error>("no single rank has all the logits to sample from");
  }

  std::vector<BlockOutput> take_trace() override {
    return run_collective(*transport_, [&] {
      broadcast_command({RankCommand::Kind::trace});
      return gather_trace(*local_rank_.executor, *transport_);
    });
  }

  uint64_t scan_weights() override {
    return sum_over_ranks(RankCommand::Kind::scan_weights, &Executor::scan_weights);
  }
  uint64_t disk_bytes() override {
    return sum_over_ranks(RankCommand::Kind::disk_bytes, &Executor::disk_bytes);
  }
  void check_weights() const override {
    check_unquantized_weights(*model_, local_rank_.executor->files());
  }

 private:
  void broadcast_command(RankCommand command) {
    command.tokens = fault_injector_->tokens;
    transport_->broadcast(std::as_writable_bytes(std::span(&command, 1)));
  }

  uint64_t sum_over_ranks(RankCommand::Kind kind, uint64_t (Executor::*method)()) {
    return run_collective(*transport_, [&] {
      broadcast_command({kind});
      uint64_t sum = (*local_rank_.executor.*method)();
      for (int rank = 1; rank < transport_->size(); ++rank) {
        uint64_t number = 0;
        transport_->receive(rank, std::as_writable_bytes(std::span(&number, 1)));
        sum += number;
      }
      return sum;
    });
  }

  Followers followers_;
  std::shared_ptr<const Graph> model_;
  std::shared_ptr<Transport> transport_;
  std::shared_ptr<FaultInjector> fault_injector_;
  std::vector<Range> logit_ranges_;  // The part of the vocabulary that each rank computes.
  std::vector<float> logits_;
  Rank local_rank_;
  std::optional<KvSlots> kv_slots_;
  int64_t outputs_ = 0;
};

}  // namespace

std::unique_ptr<Runner> make_leader(std::shared_ptr<const Graph> model, RankSetup setup,
                                    const Reporter& reporter) {
  return std::make_unique<Leader>(std::move(model), std::move(setup), reporter);
}

std::unique_ptr<Runner> make_threaded_leader(std::shared_ptr<const Graph> model,
                                             ParallelPlacement parallel_placement,
                                             const RuntimeEnv& env,
                                             const std::function<std::vector<File>()>& open_shards,
                                             const Reporter& reporter) {
  const auto shared = std::make_shared<const ParallelPlacement>(std::move(parallel_placement));
  const auto transports = connect_threads(shared->parallel.mesh.ranks());
  Followers followers;
  RankSetup setup = run_collective(*transports.front(), [&] {
    for (const auto& transport : std::span(transports).subspan(1)) {
      followers.threads.emplace_back([shared, transport, env, shards = open_shards()]() mutable {
        run_follower({*shared, transport, env, std::move(shards)});
      });
    }
    return RankSetup{*shared, transports.front(), env, open_shards()};
  });
  return std::make_unique<Leader>(std::move(model), std::move(setup), reporter,
                                  std::move(followers));
}

}  // namespace shardfit
