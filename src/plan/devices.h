#pragma once

#include <compare>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/cgroup.h"
#include "base/limits.h"
#include "shardfit/plan.h"

namespace shardfit {

/// In the order in which a model passes through them.
enum class DeviceKind { cuda, cpu, reference };

constexpr const char* kDisk = "disk";
constexpr const char* kGivenBudget = "--max-memory";  ///< As the source of one.

struct DeviceName {
  DeviceKind kind = DeviceKind::cpu;
  int index = -1;  ///< -1 for all of the host: "cpu".

  /// A bare number is a GPU. `where` says who gave the name.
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

/// What one rank has to itself.
struct Seat {
  DeviceBudget device;
  DeviceName named;  ///< What `--max-memory` calls it, or the whole that it is a share of.
  int threads = 1;
  std::string host;  ///< Empty for a thread of this process.
};

/// An allowance of host memory for a GPU's context, libraries and staging buffers.
constexpr uint64_t kHostBytesPerGpu = 768 * kMiB;

struct GpuMemory {
  uint64_t budget = 0;
  uint64_t driver_reserve = 0;
  std::string absence;     ///< Why the GPU cannot be used, if it cannot.
  bool is_faulty = false;  ///< It is there, but failed when it was tried.
  /// It is then no default device. If it is named, loading finds the fault and recovers.
  bool miscomputed = false;
};

/// The machine as plain data: the planner never sees a device.
struct Machine {
  AvailableMemory memory;
  int cores = 1;
  // Asked only when they matter, since answering starts the driver.
  std::function<std::vector<int>()> usable_gpus = [] { return std::vector<int>(); };
  std::function<GpuMemory(int index)> gpu = [](int) {
    return GpuMemory{.absence = "none is known"};
  };
  std::function<int()> gpu_count = [] { return 0; };

  /// That a launcher has started. If there are several, each says where it sits.
  int processes = 1;
  std::function<std::vector<Seat>()> seats_of_processes;
};

/// The devices that the options select, in order, with their budgets. `implied` stands in where the
/// options name none.
std::vector<DeviceBudget> select_devices(const PlacementOptions& options, const Machine& machine,
                                         uint64_t host_overhead_bytes,
                                         const std::vector<DeviceName>& implied = {});

}  // namespace shardfit
