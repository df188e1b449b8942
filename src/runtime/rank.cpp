#include "runtime/rank.h"

#include <algorithm>
#include <array>

#include "distributed/nccl/nccl_communicator.h"
#include "runtime/open_devices.h"

namespace shardfit {
namespace {

// An all-reduce uses all links of a pipeline stage at once. If one link must be staged through the
// host, all of them are.
std::unique_ptr<Communicator> connect(const Post& post, const Rig& rig, const Reporter& reporter) {
  std::unique_ptr<Communicator> direct;
  if (rig.precautions.detours.empty()) {
    if (std::ranges::all_of(post.names, &DeviceName::is_host)) {
      direct = make_direct_communicator(post.transport, post.group(), post.device);
    } else if (std::ranges::none_of(post.names, &DeviceName::is_host)) {
      direct = nccl::connect(post.transport, post.group(), post.device, reporter);
    }
  }
  return direct ? rig.interposer->wrap_link(std::move(direct), post)
                : make_staged_communicator(post.transport, post.group(), post.device);
}

void obey(const Rank& rank, const Shard& shard, Transport& transport, Interposer& interposer) {
  Executor& executor = *rank.executor;
  const auto answer = [&](uint64_t number) {
    transport.send(0, std::as_bytes(std::span(&number, 1)));
  };
  for (Order order;;) {
    transport.broadcast(std::as_writable_bytes(std::span(&order, 1)));
    if (order.tokens > interposer.tokens) interposer.tokens = order.tokens;
    switch (order.kind) {
      case Order::Kind::forward:
        executor.next_inputs().broadcast(transport);
        executor.run_inputs();
        break;
      case Order::Kind::logits:
        transport.send(0, std::as_bytes(executor.logits(order.output).first(shard.logits.size())));
        rank.check();
        break;
      case Order::Kind::trace:
        gather_trace(executor, transport);
        break;
      case Order::Kind::scan_weights:
        answer(executor.scan_weights());
        break;
      case Order::Kind::disk_bytes:
        answer(executor.disk_bytes());
        break;
      case Order::Kind::end:
        return;
    }
  }
}

}  // namespace

Rank Rank::load(RankSetup setup, const Reporter& reporter) {
  const RankPlacement& own = setup.placed.ranks[setup.transport->rank()];
  const std::shared_ptr<const Graph> model(own.shard, &own.shard->model);
  std::vector<std::unique_ptr<Device>> devices = open_devices(*model, own.placement, setup.rig);
  Post post{setup.placed.parallel.mesh, {}, *setup.transport, *devices.front()};
  for (const RankResources& seat : setup.placed.parallel.rank_resources)
    post.names.push_back(seat.device.name);
  std::unique_ptr<Communicator> link = connect(post, setup.rig, reporter);
  GuardedLink* guard = nullptr;
  if (setup.rig.precautions.checks) {
    auto guarded = std::make_unique<GuardedLink>(std::move(link), post);
    guard = guarded.get();
    link = std::move(guarded);
    // A failure is raised before the communicator is destroyed, because other ranks' devices may be
    // waiting in it.
    run_collective(*setup.transport, [&] { guard->test(); });
  }
  // Checking the transport at each progress report lets another rank's failure end a long load.
  const Reporter watchful{reporter.warn,
                          [reporter, transport = setup.transport](const Progress& progress) {
                            transport->check();
                            reporter.progress(progress);
                          }};
  return {std::make_unique<Executor>(model, own.placement,
                                     Executor::Devices{std::move(devices), std::move(link)},
                                     std::move(setup.shards), watchful,
                                     Precautions{.traces = setup.rig.precautions.traces}),
          guard};
}

std::vector<BlockOutput> gather_trace(Executor& executor, Transport& transport) {
  std::vector<BlockOutput> trace = executor.take_trace();
  if (transport.rank() != 0) {
    for (const BlockOutput& block : trace) {
      const std::array<uint64_t, 2> head = {block.has_experts ? 1U : 0U, block.values.size()};
      transport.send_text(0, block.module);
      transport.send_text(0, block.device);
      transport.send(0, std::as_bytes(std::span(head)));
      transport.send(0, std::as_bytes(std::span(block.values)));
    }
    transport.send_text(0, "");
    return {};
  }
  for (int rank = 1; rank < transport.size(); ++rank) {
    for (std::string module; !(module = transport.receive_text(rank)).empty();) {
      BlockOutput& block = trace.emplace_back(BlockOutput{module, transport.receive_text(rank)});
      std::array<uint64_t, 2> head{};
      transport.receive(rank, std::as_writable_bytes(std::span(head)));
      block.has_experts = head[0] != 0;
      block.values.resize(head[1]);
      transport.receive(rank, std::as_writable_bytes(std::span(block.values)));
    }
  }
  return trace;
}

void follow_orders(RankSetup setup) noexcept {
  const std::shared_ptr<Transport> transport = setup.transport;
  const RankPlacement& own = setup.placed.ranks[transport->rank()];
  const std::shared_ptr<Interposer> interposer = setup.rig.interposer;
  std::string warnings;
  // The rank must outlive the `raise` below, because its device may be waiting for other ranks.
  Rank rank;
  try {
    bind_thread_to(own.placement.devices.front().name);
    const auto keep = [&](std::string_view warning) { warnings.append(warning).append("\n"); };
    rank = Rank::load(std::move(setup), {keep});
    transport->gather_text(warnings);
    obey(rank, *own.shard, *transport, *interposer);
  } catch (...) {
    transport->raise(Failure::of(std::current_exception(), transport->rank()));
  }
}

}  // namespace shardfit
