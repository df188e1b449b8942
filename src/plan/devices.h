// Device names, memory budgets and the description of the machine that the planner works from.
#pragma once

#include <compare>
#include <functional>
#include <string>
#include <vector>

#include "base/cgroup.h"
#include "base/limits.h"
#include "shardfit/plan.h"

namespace shardfit {

/// When layers are split across devices, they fill the kinds in this order.
enum class DeviceKind { cuda, cpu, reference };

constexpr const char* kDisk = "disk";
/// The value of `DeviceBudget::source` if the user set the budget.
constexpr const char* kGivenBudget = "--max-memory";

/// Whether a name that a user typed means the disk.
bool is_disk(std::string_view text);

struct DeviceName {
  DeviceKind kind = DeviceKind::cpu;
  int index = -1;  ///< -1 means the whole host, written "cpu".

  /// Parses a name such as "cpu", "cpu:1" or "cuda:0". A bare number means a GPU. Error messages
  /// cite `where` as the source of the text.
  static DeviceName parse(std::string_view text, std::string_view where);
  std::string text() const;
  bool is_host() const { return kind != DeviceKind::cuda; }
  auto operator<=>(const DeviceName&) const = default;  // NOLINT(modernize-use-nullptr)
};

struct DeviceBudget {
  DeviceName name;
  uint64_t bytes = 0;
  std::string source;
  uint64_t driver_reserve = 0;
};

struct RankResources {
  DeviceBudget device;
  /// The device's name in `--max-memory`. It is "cpu" if several ranks divide the host's budget.
  DeviceName flag_name;
  int threads = 1;
  std::string host;  ///< Host name. Empty if the rank is a thread of this process.
};

/// Host memory reserved for each GPU's CUDA context, libraries and staging buffers.
constexpr uint64_t kHostBytesPerGpu = 768 * kMiB;

struct GpuMemory {
  uint64_t budget = 0;
  uint64_t driver_reserve = 0;
  std::string why_unavailable;  ///< Empty if the GPU can be used.
  bool is_faulty = false;       ///< The GPU exists, but measuring it failed.
  /// The GPU gave wrong answers in its known-answer test, so it is not a default device. If the
  /// user names it anyway, loading detects the fault and recovers.
  bool failed_self_test = false;
};

/// The machine, described as plain data. The planner never opens a device.
struct Machine {
  AvailableMemory memory;
  int cores = 1;
  // The GPU queries are lazy, because answering them starts the CUDA driver.
  std::function<std::vector<int>()> usable_gpus = [] { return std::vector<int>(); };
  std::function<GpuMemory(int index)> gpu = [](int) {
    return GpuMemory{.why_unavailable = "none is known"};
  };
  std::function<int()> gpu_count = [] { return 0; };

  /// Number of processes that the MPI launcher started. If there are several,
  /// `gather_rank_resources` collects each one's resources.
  int processes = 1;
  std::function<std::vector<RankResources>()> gather_rank_resources;
};

/// Returns the devices that the options select, in order, with their budgets. `implied` is used if
/// the options name no device.
std::vector<DeviceBudget> select_devices(const PlacementOptions& options, const Machine& machine,
                                         uint64_t host_overhead_bytes,
                                         const std::vector<DeviceName>& implied = {});

}  // namespace shardfit
