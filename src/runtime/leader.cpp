#include "runtime/leader.h"

#include <thread>

#include "base/error.h"
#include "base/strings.h"
#include "base/warn_once.h"
#include "distributed/thread_transport.h"
#include "runtime/loader.h"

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
        interposer_(setup.rig.interposer) {
    run_collective(*transport_, [&] {
      for (const RankPlacement& rank : setup.placed.ranks) parts_.push_back(rank.shard->logits);
      logits_.resize(model_->config.vocabulary);
      const Reporter once = deduplicate_warnings(reporter);
      own_ = Rank::load(std::move(setup), once);
      sequences_.emplace(sequences_for(*model_, sizing()));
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
      give({Order::Kind::end});
    } catch (const Error&) {
      return;  // A failure has ended the other ranks already.
    }
  }

  const Graph& model() const override { return *model_; }
  const RuntimeConfig& sizing() const override { return own_.executor->sizing(); }
  Sequences& sequences() override { return *sequences_; }

  void forward(std::span<const BatchToken> tokens) override {
    CallInputs& inputs =
        *run_collective(*transport_, [&] { return &own_.executor->next_inputs(); });
    // This is outside `run_collective`, so that invalid tokens do not end the other ranks.
    inputs.set(tokens, *sequences_);
    outputs_ = inputs.launch().outputs;
    run_collective(*transport_, [&] {
      give({Order::Kind::forward});
      inputs.broadcast(*transport_);
      own_.executor->run_inputs();
    });
  }

  std::span<float> logits(int64_t output) override {
    check_output(output, outputs_);
    run_collective(*transport_, [&] {
      give({Order::Kind::logits, output});
      const std::span<const float> own = own_.executor->logits(output).first(parts_.front().size());
      std::ranges::copy(own, logits_.begin() + parts_.front().begin);
      for (int rank = 1; rank < transport_->size(); ++rank) {
        const auto part = std::span(logits_).subspan(parts_[rank].begin, parts_[rank].size());
        transport_->receive(rank, std::as_writable_bytes(part));
      }
      own_.check();
      transport_->check();
    });
    return logits_;
  }

  bool can_pick() const override { return false; }
  SampleResult pick(int64_t /*output*/, const Sampling& /*sampling*/,
                    std::span<const TokenId> /*penalized*/, double /*uniform*/) override {
    fail<Error>("no one rank has all the logits to pick from");
  }

  std::vector<BlockOutput> take_trace() override {
    return run_collective(*transport_, [&] {
      give({Order::Kind::trace});
      return gather_trace(*own_.executor, *transport_);
    });
  }

  uint64_t scan_weights() override {
    return total(Order::Kind::scan_weights, &Executor::scan_weights);
  }
  uint64_t disk_bytes() override { return total(Order::Kind::disk_bytes, &Executor::disk_bytes); }
  void check_weights() const override { check_plain_weights(*model_, own_.executor->files()); }

 private:
  void give(Order order) {
    order.tokens = interposer_->tokens;
    transport_->broadcast(std::as_writable_bytes(std::span(&order, 1)));
  }

  uint64_t total(Order::Kind kind, uint64_t (Executor::*own)()) {
    return run_collective(*transport_, [&] {
      give({kind});
      uint64_t sum = (*own_.executor.*own)();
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
  std::shared_ptr<Interposer> interposer_;
  std::vector<Range> parts_;  // The part of the vocabulary that each rank computes.
  std::vector<float> logits_;
  Rank own_;
  std::optional<Sequences> sequences_;
  int64_t outputs_ = 0;
};

}  // namespace

std::unique_ptr<Runner> lead(std::shared_ptr<const Graph> model, RankSetup setup,
                             const Reporter& reporter) {
  return std::make_unique<Leader>(std::move(model), std::move(setup), reporter);
}

std::unique_ptr<Runner> lead_threads(std::shared_ptr<const Graph> model, ParallelPlacement placed,
                                     const Rig& rig,
                                     const std::function<std::vector<File>()>& open_shards,
                                     const Reporter& reporter) {
  const auto shared = std::make_shared<const ParallelPlacement>(std::move(placed));
  const auto transports = connect_threads(shared->parallel.mesh.ranks());
  Followers followers;
  RankSetup own = run_collective(*transports.front(), [&] {
    for (const auto& transport : std::span(transports).subspan(1)) {
      followers.threads.emplace_back([shared, transport, rig, shards = open_shards()]() mutable {
        follow_orders({*shared, transport, rig, std::move(shards)});
      });
    }
    return RankSetup{*shared, transports.front(), rig, open_shards()};
  });
  return std::make_unique<Leader>(std::move(model), std::move(own), reporter, std::move(followers));
}

}  // namespace shardfit
