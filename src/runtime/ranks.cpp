#include "runtime/ranks.h"

#include <algorithm>
#include <thread>

#include "base/error.h"
#include "base/strings.h"
#include "base/topology.h"
#include "base/warn_once.h"
#include "distributed/nccl/nccl_communicator.h"
#include "distributed/thread_transport.h"
#include "runtime/executor.h"
#include "runtime/guard/checked_communicator.h"
#include "runtime/open_devices.h"

namespace shardfit {
namespace {

/// What rank 0 tells all ranks to do next. Only rank 0 has the KV slots, samples and prints.
struct RankCommand {
  enum class Kind { forward, logits, hidden_state, trace, scan_weights, disk_bytes, end };

  Kind kind = Kind::end;
  int64_t output = 0;
  int64_t tokens = 0;  ///< Rank 0's token count, for another process's `FaultInjector`.
};

// An all-reduce uses all links of a pipeline stage at once. If one link must be staged through the
// host, all of them are.
std::unique_ptr<Communicator> connect(const RankContext& context, const RuntimeEnv& env,
                                      const Reporter& reporter) {
  std::unique_ptr<Communicator> direct;
  if (env.checks.staged_links.empty()) {
    if (std::ranges::all_of(context.device_names, &DeviceName::is_host)) {
      direct = make_host_communicator(context.transport, context.group(), context.device, false);
    } else if (std::ranges::none_of(context.device_names, &DeviceName::is_host)) {
      direct = nccl::connect(context.transport, context.group(), context.device, reporter);
    }
  }
  return direct ? env.fault_injector->wrap_communicator(std::move(direct), context)
                : make_host_communicator(context.transport, context.group(), context.device, true);
}

/// All ranks must call this together. The setup's transport must outlive the result.
std::unique_ptr<Executor> load_shard(RankSetup setup, const Reporter& reporter) {
  const RankPlacement& rank_placement = setup.parallel_placement.ranks[setup.transport->rank()];
  const std::shared_ptr<const Graph> model(rank_placement.shard, &rank_placement.shard->model);
  std::vector<std::unique_ptr<Device>> devices =
      open_devices(*model, rank_placement.placement, setup.env);
  RankContext context{
      setup.parallel_placement.parallel.mesh, {}, *setup.transport, *devices.front()};
  for (const RankResources& resources : setup.parallel_placement.parallel.rank_resources)
    context.device_names.push_back(resources.device.name);
  std::unique_ptr<Communicator> communicator = connect(context, setup.env, reporter);
  if (setup.env.checks.enabled)
    communicator = make_checked_communicator(std::move(communicator), context);
  // Checking the transport at each progress report lets another rank's failure end a long load.
  const Reporter checking_reporter{
      reporter.warn, [reporter, transport = setup.transport](const Progress& progress) {
        transport->check();
        reporter.progress(progress);
      }};
  return std::make_unique<Executor>(model, rank_placement.placement, std::move(devices),
                                    std::move(setup.shards), checking_reporter,
                                    CheckConfig{.record_traces = setup.env.checks.record_traces},
                                    std::move(communicator));
}

/// Gathers every rank's trace on rank 0. All ranks must call this together.
std::vector<BlockOutput> gather_trace(Executor& executor, Transport& transport) {
  std::vector<BlockOutput> trace = executor.take_trace();
  if (transport.rank() != 0) {
    for (BlockOutput& block : trace) {
      size_t size = block.values.size();
      transport.send_text(0, block.module);
      transport.send_text(0, block.device);
      transport.send(0, as_message(block.has_experts));
      transport.send(0, as_message(size));
      transport.send(0, std::as_bytes(std::span(block.values)));
    }
    transport.send_text(0, "");
    return {};
  }
  for (int rank = 1; rank < transport.size(); ++rank) {
    for (std::string module; !(module = transport.receive_text(rank)).empty();) {
      BlockOutput& block = trace.emplace_back(BlockOutput{module, transport.receive_text(rank)});
      size_t size = 0;
      transport.receive(rank, as_message(block.has_experts));
      transport.receive(rank, as_message(size));
      block.values.resize(size);
      transport.receive(rank, std::as_writable_bytes(std::span(block.values)));
    }
  }
  return trace;
}

/// Runs a command that counts bytes, and returns the sum over all ranks.
uint64_t count_bytes(RankCommand::Kind kind, Executor& executor, Transport& transport) {
  const uint64_t own =
      kind == RankCommand::Kind::scan_weights ? executor.scan_weights() : executor.disk_bytes();
  return static_cast<uint64_t>(transport.all_reduce_scalar(static_cast<double>(own)));
}

void serve_commands(Executor& executor, const Shard& shard, Transport& transport,
                    FaultInjector& fault_injector) {
  std::vector<float> hidden_state(shard.model.config.hidden);
  for (RankCommand command;;) {
    transport.broadcast(as_message(command));
    if (command.tokens > fault_injector.tokens) fault_injector.tokens = command.tokens;
    switch (command.kind) {
      case RankCommand::Kind::forward:
        executor.next_batch().broadcast(transport);
        executor.run_batch();
        break;
      case RankCommand::Kind::logits:
        transport.send(0,
                       std::as_bytes(executor.logits(command.output).first(shard.logits.size())));
        executor.devices().communicator().verify();
        break;
      case RankCommand::Kind::hidden_state:
        if (transport.rank() + 1 < transport.size()) break;
        executor.read_hidden_states({command.output, command.output + 1}, hidden_state);
        transport.send(0, std::as_bytes(std::span(hidden_state)));
        break;
      case RankCommand::Kind::trace:
        gather_trace(executor, transport);
        break;
      case RankCommand::Kind::scan_weights:
      case RankCommand::Kind::disk_bytes:
        count_bytes(command.kind, executor, transport);
        break;
      case RankCommand::Kind::end:
        return;
    }
  }
}

class Leader final : public Runner {
 public:
  Leader(std::shared_ptr<const Graph> model, RankSetup setup, const Reporter& reporter,
         std::vector<std::jthread> followers = {})
      : followers_(std::move(followers)),
        model_(std::move(model)),
        transport_(setup.transport),
        fault_injector_(setup.env.fault_injector),
        has_last_stage_(setup.parallel_placement.parallel.mesh.pp == 1) {
    run_collective(*transport_, [&] {
      for (const RankPlacement& rank : setup.parallel_placement.ranks)
        logit_ranges_.push_back(rank.shard->logits);
      logits_.resize(model_->config.vocabulary);
      const Reporter once = deduplicate_warnings(reporter);
      executor_ = load_shard(std::move(setup), once);
      kv_pool_.emplace(make_kv_pool(*model_, runtime_config()));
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
  const RuntimeConfig& runtime_config() const override { return executor_->runtime_config(); }
  KvPool& kv_pool() override { return *kv_pool_; }

  void forward_with(WeightSet weights, std::span<const BatchToken> tokens) override {
    ForwardBatch& inputs = *run_collective(*transport_, [&] { return &executor_->next_batch(); });
    // This is outside `run_collective`, so that invalid tokens do not end the other ranks.
    inputs.set(tokens, *kv_pool_, weights);
    outputs_ = inputs.launch().outputs;
    run_collective(*transport_, [&] {
      broadcast_command({RankCommand::Kind::forward});
      inputs.broadcast(*transport_);
      executor_->run_batch();
    });
  }

  std::span<float> logits(int64_t output) override {
    check_output_index(output, outputs_);
    run_collective(*transport_, [&] {
      broadcast_command({RankCommand::Kind::logits, output});
      const std::span<const float> own =
          executor_->logits(output).first(logit_ranges_.front().size());
      std::ranges::copy(own, logits_.begin() + logit_ranges_.front().begin);
      for (int rank = 1; rank < transport_->size(); ++rank) {
        const auto part =
            std::span(logits_).subspan(logit_ranges_[rank].begin, logit_ranges_[rank].size());
        transport_->receive(rank, std::as_writable_bytes(part));
      }
      executor_->devices().communicator().verify();
      transport_->check();
    });
    return logits_;
  }

  void read_hidden_states(Range outputs, std::span<float> to) override {
    check_output_index(outputs.end - 1, outputs_);
    run_collective(*transport_, [&] {
      if (has_last_stage_) return executor_->read_hidden_states(outputs, to);
      const int64_t width = model_->config.hidden;
      for (int64_t row = 0; row < outputs.size(); ++row) {
        broadcast_command({RankCommand::Kind::hidden_state, outputs.begin + row});
        transport_->receive(transport_->size() - 1,
                            std::as_writable_bytes(to.subspan(row * width, width)));
      }
    });
  }

  bool can_sample() const override { return false; }
  SampleResult sample(int64_t /*output*/, const Sampling& /*sampling*/,
                      std::span<const TokenId> /*penalized*/, double /*uniform*/) override {
    fail<Error>("no single rank has all the logits to sample from");
  }

  std::vector<BlockOutput> take_trace() override {
    return run_collective(*transport_, [&] {
      broadcast_command({RankCommand::Kind::trace});
      return gather_trace(*executor_, *transport_);
    });
  }

  uint64_t scan_weights() override { return sum_over_ranks(RankCommand::Kind::scan_weights); }
  uint64_t disk_bytes() override { return sum_over_ranks(RankCommand::Kind::disk_bytes); }
  void check_weights() const override { check_unquantized_weights(*model_, executor_->files()); }

 private:
  void broadcast_command(RankCommand command) {
    command.tokens = fault_injector_->tokens;
    transport_->broadcast(as_message(command));
  }

  uint64_t sum_over_ranks(RankCommand::Kind kind) {
    return run_collective(*transport_, [&] {
      broadcast_command({kind});
      return count_bytes(kind, *executor_, *transport_);
    });
  }

  // The threads of the other ranks. They exit at the `end` command or after a failure.
  std::vector<std::jthread> followers_;
  std::shared_ptr<const Graph> model_;
  std::shared_ptr<Transport> transport_;
  std::shared_ptr<FaultInjector> fault_injector_;
  bool has_last_stage_;
  std::vector<Range> logit_ranges_;  // The part of the vocabulary that each rank computes.
  std::vector<float> logits_;
  std::unique_ptr<Executor> executor_;
  std::optional<KvPool> kv_pool_;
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
  std::vector<std::jthread> followers;
  RankSetup setup = run_collective(*transports.front(), [&] {
    for (const auto& transport : std::span(transports).subspan(1)) {
      followers.emplace_back([shared, transport, env, shards = open_shards()]() mutable {
        run_follower({*shared, transport, env, std::move(shards)});
      });
    }
    return RankSetup{*shared, transports.front(), env, open_shards()};
  });
  return std::make_unique<Leader>(std::move(model), std::move(setup), reporter,
                                  std::move(followers));
}

void run_follower(RankSetup setup) noexcept {
  const std::shared_ptr<Transport> transport = setup.transport;
  const RankPlacement& rank_placement = setup.parallel_placement.ranks[transport->rank()];
  const std::shared_ptr<FaultInjector> fault_injector = setup.env.fault_injector;
  std::string warnings;
  // The executor must outlive the `raise` below, because its device may be waiting for other ranks.
  std::unique_ptr<Executor> executor;
  try {
    if (const auto node = numa_node_of(rank_placement.placement.devices.front().name))
      bind_thread_to_node(*node);
    const auto collect_warning = [&](std::string_view warning) {
      warnings.append(warning).append("\n");
    };
    executor = load_shard(std::move(setup), {collect_warning});
    transport->gather_text(warnings);
    serve_commands(*executor, *rank_placement.shard, *transport, *fault_injector);
  } catch (...) {
    transport->raise(Failure::of(std::current_exception(), transport->rank()));
  }
}

}  // namespace shardfit
