#pragma once

#include <compare>
#include <optional>
#include <string>
#include <vector>

#include "base/cgroup.h"
#include "shardfit/plan.h"

namespace shardfit {

/// In the order in which a model passes through them.
enum class DeviceKind { cuda, cpu, reference };

constexpr const char* kDisk = "disk";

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
};

/// The machine as plain data: the planner never sees a device.
struct Machine {
  AvailableMemory memory;
  int cores = 1;
};

/// The devices that the options select, in order, with their budgets. `implied` stands in where the
/// options name none.
std::vector<DeviceBudget> select_devices(const PlacementOptions& options, const Machine& machine,
                                         uint64_t host_overhead_bytes,
                                         const std::vector<DeviceName>& implied = {});

}  // namespace shardfit
