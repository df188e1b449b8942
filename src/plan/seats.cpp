#include "plan/seats.h"

#include <algorithm>

#include "base/error.h"
#include "base/numeric.h"
#include "base/strings.h"

namespace shardfit {
namespace {

constexpr uint64_t kNcclBytes = 512 * kMiB;  // Reserved for NCCL's buffers and kernels.

bool names_devices(const PlacementOptions& options) {
  return !options.devices.empty() || !options.max_memory.empty();
}

bool is_empty(const DeviceBudget& device) {
  return device.bytes == 0;
}

DeviceBudget leaving_room_for_nccl(DeviceBudget device) {
  if (device.name.is_host() || device.source == kGivenBudget) return device;
  const uint64_t reserve = std::min(device.bytes, kNcclBytes);
  device.bytes -= reserve;
  device.driver_reserve += reserve;
  return device;
}

std::vector<DeviceName> first_gpus(const Machine& machine, int count) {
  const std::vector<int> usable = machine.usable_gpus();
  std::vector<DeviceName> names;
  if (std::ssize(usable) < count) return names;
  for (int i = 0; i < count; ++i) names.push_back({DeviceKind::cuda, usable[i]});
  return names;
}

std::vector<DeviceBudget> named_or(const PlacementOptions& options, const Machine& machine,
                                   uint64_t program_bytes, int gpus) {
  std::vector<DeviceName> implied;
  if (!names_devices(options)) implied = first_gpus(machine, gpus);
  if (implied.empty()) implied = {{DeviceKind::cpu}};
  std::vector<DeviceBudget> devices = select_devices(options, machine, program_bytes, implied);
  // If every budget is zero, keep the devices so that the plan can show the shortfall.
  if (!std::ranges::all_of(devices, is_empty)) std::erase_if(devices, is_empty);
  return devices;
}

}  // namespace

int process_threads(const PlacementOptions& options, const Machine& machine, int sharers) {
  const int usual = std::clamp(machine.cores / sharers, 1, limits::kThreads);
  return static_cast<int>(
      check_in_range("--threads", options.threads.value_or(usual), 1, limits::kThreads));
}

std::vector<DeviceBudget> possible_ranks(std::vector<DeviceBudget> devices) {
  const auto is_host = [](const DeviceBudget& device) { return device.name.is_host(); };
  if (!std::ranges::all_of(devices, is_empty)) std::erase_if(devices, is_empty);
  if (!std::ranges::all_of(devices, is_host)) std::erase_if(devices, is_host);
  return devices;
}

std::vector<Seat> seat_threads(const PlacementOptions& options, const Machine& machine,
                               uint64_t program_bytes, int ranks) {
  const std::vector<DeviceBudget> named = named_or(options, machine, program_bytes, ranks);
  const std::vector<DeviceBudget> devices =
      std::ssize(named) == ranks ? named : possible_ranks(named);
  const bool divides = devices.size() == 1 && devices.front().name.index < 0;
  if (!divides && std::ssize(devices) != ranks) {
    std::vector<std::string> names;
    names.reserve(named.size());
    for (const DeviceBudget& device : named) names.push_back(device.name.text());
    fail("--tp and --pp make {} ranks, each on a device of its own, but the devices are {}", ranks,
         join(names, ", "));
  }
  const int threads = std::max(1, process_threads(options, machine) / ranks);
  std::vector<Seat> seats;
  for (int rank = 0; rank < ranks; ++rank) {
    const DeviceBudget& device = devices[divides ? 0 : rank];
    Seat& seat = seats.emplace_back(Seat{leaving_room_for_nccl(device), device.name, threads});
    if (!divides) continue;
    seat.device.name.index = rank;
    seat.device.bytes /= ranks;
  }
  return seats;
}

Seat seat_process(const PlacementOptions& options, const Machine& machine, uint64_t program_bytes,
                  const Neighbours& neighbours) {
  const std::vector<DeviceBudget> devices = [&] {
    const uint64_t all_programs = program_bytes * neighbours.on_host.count;
    if (names_devices(options)) return possible_ranks(named_or(options, machine, all_programs, 0));
    // Measuring a GPU leaves a CUDA context on it, so a rank measures only its own GPU.
    if (machine.gpu_count() < neighbours.on_gpus.count) {
      return select_devices(options, machine, all_programs, {{DeviceKind::cpu}});
    }
    return select_devices(options, machine, 0, {{DeviceKind::cuda, neighbours.on_gpus.index}});
  }();
  const bool has_own_gpu = !names_devices(options) && !devices.front().name.is_host();
  const Neighbours::Turn turn = has_own_gpu                      ? Neighbours::Turn()
                                : devices.front().name.is_host() ? neighbours.on_host
                                                                 : neighbours.on_gpus;
  const auto count = static_cast<int>(devices.size());
  const DeviceBudget& device = devices[turn.index % count];
  Seat seat{leaving_room_for_nccl(device), device.name,
            process_threads(options, machine, neighbours.on_cores)};
  if (device.source != kGivenBudget) {
    seat.device.bytes /= ceil_div(turn.count - turn.index % count, count);
  }
  if (device.name.index < 0) seat.device.name.index = turn.index;
  return seat;
}

}  // namespace shardfit
