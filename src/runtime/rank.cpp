#include "runtime/rank.h"

#include <algorithm>

#include "comm/nccl/link.h"
#include "runtime/open_devices.h"

namespace shardfit {
namespace {

std::unique_ptr<Link> connect(const Team& team, Transport& transport, Device& device,
                              const Reporter& reporter) {
  const Range group = team.grid.group_of(transport.rank());
  const auto is_host = [](const Seat& seat) { return seat.device.name.is_host(); };
  if (std::ranges::none_of(team.seats, is_host)) {
    if (auto link = nccl::connect(transport, group, device, reporter)) return link;
  }
  return make_host_link(transport, group, device);
}

void obey(Executor& executor, const Shard& shard, Transport& transport) {
  const auto answer = [&](uint64_t number) {
    transport.send(0, std::as_bytes(std::span(&number, 1)));
  };
  for (Order order;;) {
    transport.broadcast(std::as_writable_bytes(std::span(&order, 1)));
    switch (order.kind) {
      case Order::Kind::forward:
        executor.next_inputs().broadcast(transport);
        executor.run_inputs();
        break;
      case Order::Kind::logits:
        transport.send(0, std::as_bytes(executor.logits(order.output).first(shard.logits.size())));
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

std::unique_ptr<Executor> load_rank(RankSetup setup, const Reporter& reporter) {
  const RankPlacement& own = setup.placed.ranks[setup.transport->rank()];
  const std::shared_ptr<const Description> model(own.shard, &own.shard->model);
  std::vector<std::unique_ptr<Device>> devices = open_devices(*model, own.placement, setup.kernels);
  std::unique_ptr<Link> link =
      connect(setup.placed.team, *setup.transport, *devices.front(), reporter);
  // The loss of another rank ends a long load.
  const Reporter watchful{reporter.warn,
                          [reporter, transport = setup.transport](const Progress& progress) {
                            transport->check();
                            reporter.progress(progress);
                          }};
  return std::make_unique<Executor>(model, own.placement,
                                    Executor::Devices{std::move(devices), std::move(link)},
                                    std::move(setup.shards), watchful);
}

void follow_orders(RankSetup setup) noexcept {
  const std::shared_ptr<Transport> transport = setup.transport;
  const RankPlacement& own = setup.placed.ranks[transport->rank()];
  std::string warnings;
  // It outlives the raising of an error, since its device may be waiting for the other ranks.
  std::unique_ptr<Executor> executor;
  try {
    bind_thread_to(own.placement.devices.front().name);
    const auto keep = [&](std::string_view warning) { warnings.append(warning).append("\n"); };
    executor = load_rank(std::move(setup), {keep});
    transport->gather_text(warnings);
    obey(*executor, *own.shard, *transport);
  } catch (...) {
    transport->raise(Failure::of(std::current_exception(), transport->rank()));
  }
}

}  // namespace shardfit
