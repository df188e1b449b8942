#include "plan/devices.h"

#include <algorithm>
#include <array>
#include <set>

#include "base/error.h"
#include "base/strings.h"

namespace shardfit {
namespace {

constexpr std::array<std::string_view, 3> kKindNames = {"cuda", "cpu", "reference"};
constexpr int64_t kMaxDevices = 1024;

std::map<DeviceName, uint64_t> given_budgets(const PlacementOptions& options) {
  std::map<DeviceName, uint64_t> budgets;
  for (const auto& [text, bytes] : options.max_memory) {
    // Weights on disk stay in the checkpoint's own files, so a budget for it limits nothing.
    if (is_disk(text)) continue;
    const DeviceName name = DeviceName::parse(text, "--max-memory");
    if (!budgets.emplace(name, std::min(bytes, limits::kMemoryBytes)).second) {
      fail("--max-memory names {} twice", name.text());
    }
  }
  return budgets;
}

void check_no_overlap(const std::set<DeviceName>& names) {
  for (const DeviceName& name : names) {
    const DeviceName whole{name.kind};
    if (name == whole || !names.contains(whole)) continue;
    fail("the devices {} and {} do not mix: name the whole, or shares of it", whole.text(),
         name.text());
  }
}

// A twentieth is left for page tables and for whatever else wakes up on the host.
uint64_t default_host_budget(const Machine& machine, uint64_t taken) {
  const uint64_t usable = machine.memory.bytes - machine.memory.bytes / 20;
  return (usable - std::min(usable, taken)) / kMiB * kMiB;
}

}  // namespace

bool is_disk(std::string_view text) {
  return ascii_lower(trim(text)) == kDisk;
}

DeviceName DeviceName::parse(std::string_view text, std::string_view where) {
  const std::string lower = ascii_lower(trim(text));
  std::vector<std::string_view> parts = split(lower, ':');
  if (parts.size() == 1 && parse_integer(lower)) parts.insert(parts.begin(), "cuda");
  const auto* kind = std::ranges::find(kKindNames, parts.front());
  const int64_t index = parts.size() == 2 ? parse_integer(parts.back()).value_or(-1) : 0;
  if (kind == kKindNames.end() || parts.size() > 2 || index < 0 || index >= kMaxDevices) {
    fail("{}: {} is not a device; write cpu, cpu:N, cuda:N or N, with N below {}", where,
         quote(text), kMaxDevices);
  }
  DeviceName name{static_cast<DeviceKind>(kind - kKindNames.begin()), static_cast<int>(index)};
  if (parts.size() == 1 && name.is_host()) name.index = -1;
  return name;
}

std::string DeviceName::text() const {
  const std::string_view name = kKindNames[static_cast<size_t>(kind)];
  return index < 0 ? std::string(name) : fmt::format("{}:{}", name, index);
}

std::vector<DeviceBudget> select_devices(const PlacementOptions& options, const Machine& machine,
                                         uint64_t host_overhead_bytes,
                                         const std::vector<DeviceName>& implied) {
  const std::map<DeviceName, uint64_t> given = given_budgets(options);
  std::set<DeviceName> names;
  for (const std::string& text : options.devices) {
    if (!is_disk(text)) names.insert(DeviceName::parse(text, "--devices"));
  }
  const bool listed = !names.empty();
  uint64_t taken = host_overhead_bytes;
  for (const auto& [name, bytes] : given) {
    if (names.insert(name).second && listed) {
      fail("--max-memory names {}, which --devices leaves out", name.text());
    }
    if (name.is_host()) taken += bytes;
  }
  if (names.empty() && !(options.devices.empty() && options.max_memory.empty())) {
    fail("disk only stores weights; name a device to run them too, such as cpu");
  }
  if (names.empty()) names.insert(implied.begin(), implied.end());
  if (names.empty()) {
    for (const int index : machine.usable_gpus()) names.insert({DeviceKind::cuda, index});
    names.insert({DeviceKind::cpu});
  }
  check_no_overlap(names);
  taken += kHostBytesPerGpu * std::ranges::count(names, DeviceKind::cuda, &DeviceName::kind);

  const auto unbudgeted_hosts = std::ranges::count_if(
      names, [&](const DeviceName& name) { return name.is_host() && !given.contains(name); });
  std::vector<DeviceBudget> budgets;
  for (const DeviceName& name : names) {
    const auto found = given.find(name);
    const bool ruled_out = found != given.end() && found->second == 0;
    const GpuMemory gpu = name.is_host() || ruled_out ? GpuMemory() : machine.gpu(name.index);
    if (found != given.end()) {
      budgets.push_back({name, found->second, kGivenBudget, gpu.driver_reserve});
    } else if (name.is_host()) {
      budgets.push_back(
          {name, default_host_budget(machine, taken) / unbudgeted_hosts, machine.memory.source});
    } else if (gpu.why_unavailable.empty()) {
      budgets.push_back({name, gpu.budget, "the GPU's free memory", gpu.driver_reserve});
    } else if (gpu.is_faulty) {
      throw CheckError(gpu.why_unavailable);
    } else {
      fail(
          "there is no GPU {0} to use: {1}. To plan for one, give its budget: --max-memory "
          "{0}=22GiB",
          name.text(), gpu.why_unavailable);
    }
  }
  return budgets;
}

}  // namespace shardfit
