#include "runtime/rank.h"

#include <algorithm>
#include <array>

#include "distributed/nccl/nccl_communicator.h"
#include "runtime/open_devices.h"

namespace shardfit {
namespace {

// An all-reduce uses all links of a pipeline stage at once. If one link must be staged through the
// host, all of them are.
std::unique_ptr<Communicator> connect(const RankContext& context, const RuntimeEnv& env,
                                      const Reporter& reporter) {
  std::unique_ptr<Communicator> direct;
  if (env.checks.staged_links.empty()) {
    if (std::ranges::all_of(context.device_names, &DeviceName::is_host)) {
      direct = make_direct_communicator(context.transport, context.group(), context.device);
    } else if (std::ranges::none_of(context.device_names, &DeviceName::is_host)) {
      direct = nccl::connect(context.transport, context.group(), context.device, reporter);
    }
  }
  return direct ? env.fault_injector->wrap_communicator(std::move(direct), context)
                : make_staged_communicator(context.transport, context.group(), context.device);
}

void serve_commands(const Rank& rank, const Shard& shard, Transport& transport,
                    FaultInjector& fault_injector) {
  Executor& executor = *rank.executor;
  const auto reply = [&](uint64_t number) {
    transport.send(0, std::as_bytes(std::span(&number, 1)));
  };
  for (RankCommand command;;) {
    transport.broadcast(std::as_writable_bytes(std::span(&command, 1)));
    if (command.tokens > fault_injector.tokens) fault_injector.tokens = command.tokens;
    switch (command.kind) {
      case RankCommand::Kind::forward:
        executor.next_batch().broadcast(transport);
        executor.run_batch();
        break;
      case RankCommand::Kind::logits:
        transport.send(0,
                       std::as_bytes(executor.logits(command.output).first(shard.logits.size())));
        rank.verify();
        break;
      case RankCommand::Kind::trace:
        gather_trace(executor, transport);
        break;
      case RankCommand::Kind::scan_weights:
        reply(executor.scan_weights());
        break;
      case RankCommand::Kind::disk_bytes:
        reply(executor.disk_bytes());
        break;
      case RankCommand::Kind::end:
        return;
    }
  }
}

}  // namespace

Rank Rank::load(RankSetup setup, const Reporter& reporter) {
  const RankPlacement& rank_placement = setup.parallel_placement.ranks[setup.transport->rank()];
  const std::shared_ptr<const Graph> model(rank_placement.shard, &rank_placement.shard->model);
  std::vector<std::unique_ptr<Device>> devices =
      open_devices(*model, rank_placement.placement, setup.env);
  RankContext context{
      setup.parallel_placement.parallel.mesh, {}, *setup.transport, *devices.front()};
  for (const RankResources& resources : setup.parallel_placement.parallel.rank_resources)
    context.device_names.push_back(resources.device.name);
  std::unique_ptr<Communicator> communicator = connect(context, setup.env, reporter);
  CheckedCommunicator* checked_communicator = nullptr;
  if (setup.env.checks.enabled) {
    auto checked = std::make_unique<CheckedCommunicator>(std::move(communicator), context);
    checked_communicator = checked.get();
    communicator = std::move(checked);
    // A failure is raised before the communicator is destroyed, because other ranks' devices may be
    // waiting in it.
    run_collective(*setup.transport, [&] { checked_communicator->test_links(); });
  }
  // Checking the transport at each progress report lets another rank's failure end a long load.
  const Reporter checking_reporter{
      reporter.warn, [reporter, transport = setup.transport](const Progress& progress) {
        transport->check();
        reporter.progress(progress);
      }};
  return {std::make_unique<Executor>(model, rank_placement.placement,
                                     Executor::Devices{std::move(devices), std::move(communicator)},
                                     std::move(setup.shards), checking_reporter,
                                     CheckConfig{.record_traces = setup.env.checks.record_traces}),
          checked_communicator};
}

std::vector<BlockOutput> gather_trace(Executor& executor, Transport& transport) {
  std::vector<BlockOutput> trace = executor.take_trace();
  if (transport.rank() != 0) {
    for (const BlockOutput& block : trace) {
      const std::array<uint64_t, 2> header = {block.has_experts ? 1U : 0U, block.values.size()};
      transport.send_text(0, block.module);
      transport.send_text(0, block.device);
      transport.send(0, std::as_bytes(std::span(header)));
      transport.send(0, std::as_bytes(std::span(block.values)));
    }
    transport.send_text(0, "");
    return {};
  }
  for (int rank = 1; rank < transport.size(); ++rank) {
    for (std::string module; !(module = transport.receive_text(rank)).empty();) {
      BlockOutput& block = trace.emplace_back(BlockOutput{module, transport.receive_text(rank)});
      std::array<uint64_t, 2> header{};
      transport.receive(rank, std::as_writable_bytes(std::span(header)));
      block.has_experts = header[0] != 0;
      block.values.resize(header[1]);
      transport.receive(rank, std::as_writable_bytes(std::span(block.values)));
    }
  }
  return trace;
}

void run_follower(RankSetup setup) noexcept {
  const std::shared_ptr<Transport> transport = setup.transport;
  const RankPlacement& rank_placement = setup.parallel_placement.ranks[transport->rank()];
  const std::shared_ptr<FaultInjector> fault_injector = setup.env.fault_injector;
  std::string warnings;
  // The rank must outlive the `raise` below, because its device may be waiting for other ranks.
  Rank rank;
  try {
    bind_thread_to(rank_placement.placement.devices.front().name);
    const auto collect_warning = [&](std::string_view warning) {
      warnings.append(warning).append("\n");
    };
    rank = Rank::load(std::move(setup), {collect_warning});
    transport->gather_text(warnings);
    serve_commands(rank, *rank_placement.shard, *transport, *fault_injector);
  } catch (...) {
    transport->raise(Failure::of(std::current_exception(), transport->rank()));
  }
}

}  // namespace shardfit
