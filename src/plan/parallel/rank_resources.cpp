#include "plan/parallel/rank_resources.h"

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

DeviceBudget with_nccl_reserve(DeviceBudget device) {
  if (device.name.is_host() || device.source == kGivenBudget) return device;
  const uint64_t reserve = std::min(device.bytes, kNcclBytes);
  device.bytes -= reserve;
  device.driver_reserve += reserve;
  return device;
}

std::vector<DeviceBudget> named_or_default_devices(const PlacementOptions& options,
                                                   const Machine& machine, uint64_t program_bytes,
                                                   int gpus) {
  const std::vector<int> usable =
      names_devices(options) ? std::vector<int>() : machine.usable_gpus();
  std::vector<DeviceName> implied;
  if (std::ssize(usable) >= gpus) {
    for (int i = 0; i < gpus; ++i) implied.push_back({DeviceKind::cuda, usable[i]});
  }
  if (implied.empty()) implied = {{DeviceKind::cpu}};
  std::vector<DeviceBudget> devices = select_devices(options, machine, program_bytes, implied);
  // If every budget is zero, keep the devices so that the plan can show the shortfall.
  if (!std::ranges::all_of(devices, is_empty)) std::erase_if(devices, is_empty);
  return devices;
}

}  // namespace

int process_threads(const PlacementOptions& options, const Machine& machine, int ranks_on_cores) {
  const int default_threads = std::clamp(machine.cores / ranks_on_cores, 1, limits::kThreads);
  return static_cast<int>(
      check_in_range("--threads", options.threads.value_or(default_threads), 1, limits::kThreads));
}

std::vector<DeviceBudget> possible_ranks(std::vector<DeviceBudget> devices) {
  const auto is_host = [](const DeviceBudget& device) { return device.name.is_host(); };
  if (!std::ranges::all_of(devices, is_empty)) std::erase_if(devices, is_empty);
  if (!std::ranges::all_of(devices, is_host)) std::erase_if(devices, is_host);
  return devices;
}

std::vector<RankResources> thread_rank_resources(const PlacementOptions& options,
                                                 const Machine& machine, uint64_t program_bytes,
                                                 int ranks) {
  const std::vector<DeviceBudget> named =
      named_or_default_devices(options, machine, program_bytes, ranks);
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
  std::vector<RankResources> rank_resources;
  for (int rank = 0; rank < ranks; ++rank) {
    const DeviceBudget& device = devices[divides ? 0 : rank];
    RankResources& resources =
        rank_resources.emplace_back(RankResources{with_nccl_reserve(device), device.name, threads});
    if (!divides) continue;
    resources.device.name.index = rank;
    resources.device.bytes /= ranks;
  }
  return rank_resources;
}

RankResources process_rank_resources(const PlacementOptions& options, const Machine& machine,
                                     uint64_t program_bytes, const LocalRanks& local_ranks) {
  const std::vector<DeviceBudget> devices = [&] {
    const uint64_t all_programs = program_bytes * local_ranks.on_host.count;
    if (names_devices(options))
      return possible_ranks(named_or_default_devices(options, machine, all_programs, 0));
    // Measuring a GPU leaves a CUDA context on it, so a rank measures only its own GPU.
    if (machine.gpu_count() < local_ranks.on_gpus.count) {
      return select_devices(options, machine, all_programs, {{DeviceKind::cpu}});
    }
    return select_devices(options, machine, 0, {{DeviceKind::cuda, local_ranks.on_gpus.index}});
  }();
  const bool has_own_gpu = !names_devices(options) && !devices.front().name.is_host();
  const LocalRanks::Position position = has_own_gpu                      ? LocalRanks::Position()
                                        : devices.front().name.is_host() ? local_ranks.on_host
                                                                         : local_ranks.on_gpus;
  const auto count = static_cast<int>(devices.size());
  const DeviceBudget& device = devices[position.index % count];
  RankResources resources{with_nccl_reserve(device), device.name,
                          process_threads(options, machine, local_ranks.on_cores)};
  if (device.source != kGivenBudget) {
    resources.device.bytes /= ceil_div(position.count - position.index % count, count);
  }
  if (device.name.index < 0) resources.device.name.index = position.index;
  return resources;
}

}  // namespace shardfit
