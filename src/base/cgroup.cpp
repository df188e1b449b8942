#include "base/cgroup.h"

#include <algorithm>
#include <vector>

#include "base/error.h"
#include "base/file.h"
#include "base/limits.h"
#include "base/numeric.h"
#include "base/strings.h"
#include "shardfit/size.h"

namespace shardfit {
namespace {

// Which of these files exist depends on the kernel and the container.
std::string read_if_present(const fs::path& path) {
  try {
    return read_file(path, 16 * kMiB);
  } catch (const Error&) {
    return "";
  }
}

std::optional<int64_t> read_number(const fs::path& path) {
  return parse_integer(trim(read_if_present(path)));
}

// Returns NUMBER from the line "`key` NUMBER ...".
std::optional<int64_t> find_statistic(std::string_view table, std::string_view key) {
  for (const std::string_view line : split(table, '\n')) {
    if (line.substr(0, line.find(' ')) != key) continue;
    return parse_integer(split(trim(line.substr(key.size())), ' ').front());
  }
  return std::nullopt;
}

bool list_contains(std::string_view list, std::string_view name) {
  return std::ranges::count(split(list, ','), name) > 0;
}

// Returns the folders of this process's cgroup and its ancestors, in every hierarchy that has
// `controller`.
std::vector<fs::path> cgroup_folders(const fs::path& root, std::string_view controller) {
  const std::string groups = read_if_present(root / "proc/self/cgroup");
  const std::string mounts = read_if_present(root / "proc/self/mountinfo");
  std::vector<fs::path> folders;
  for (const std::string_view group : split(groups, '\n')) {
    const auto columns = split(group, ':');
    if (columns.size() < 3) continue;
    const bool unified = columns[1].empty();
    if (!unified && !list_contains(columns[1], controller)) continue;
    const fs::path path = group.substr(columns[0].size() + columns[1].size() + 2);

    for (const std::string_view mount : split(mounts, '\n')) {
      // ID PARENT DEVICE ROOT MOUNT_POINT OPTIONS... - TYPE SOURCE SUPER_OPTIONS
      const auto fields = split(mount, ' ');
      if (fields.size() < 10) continue;
      const std::string_view type = fields[fields.size() - 3];
      if (unified ? type != "cgroup2"
                  : type != "cgroup" || !list_contains(fields.back(), controller)) {
        continue;
      }
      folders.push_back(root / fs::path(fields[4]).relative_path());
      for (const fs::path& part : path.lexically_relative(fields[3])) {
        if (part == "..") break;
        if (part != ".") folders.push_back(folders.back() / part);
      }
    }
  }
  return folders;
}

struct MemoryFiles {
  const char* limit;
  const char* usage;
  const char* active_cache;
  const char* inactive_cache;
};
constexpr MemoryFiles kMemoryFiles[] = {
    {"memory.max", "memory.current", "active_file", "inactive_file"},
    // Above memory.high, the kernel throttles the process almost to a standstill.
    {"memory.high", "memory.current", "active_file", "inactive_file"},
    {"memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file", "total_inactive_file"},
};

}  // namespace

AvailableMemory available_memory(const fs::path& root) {
  const fs::path meminfo = root / "proc/meminfo";
  const auto free_kib = find_statistic(read_if_present(meminfo), "MemAvailable:");
  if (!free_kib) {
    fail<IoError>("{} gives no MemAvailable; set budgets with --max-memory", meminfo.string());
  }
  AvailableMemory least{*free_kib * kKiB, "available host memory"};

  for (const fs::path& folder : cgroup_folders(root, "memory")) {
    for (const MemoryFiles& files : kMemoryFiles) {
      const std::optional<int64_t> limit = read_number(folder / files.limit);
      if (!limit) continue;
      const std::string statistics = read_if_present(folder / "memory.stat");
      const int64_t cache = find_statistic(statistics, files.active_cache).value_or(0) +
                            find_statistic(statistics, files.inactive_cache).value_or(0);
      const int64_t used =
          std::max<int64_t>(read_number(folder / files.usage).value_or(0) - cache, 0);
      const uint64_t room = std::max<int64_t>(*limit - used, 0);
      if (room >= least.bytes) continue;
      least = {room, fmt::format("cgroup {} of {}, {} in use", files.limit, format_size(*limit),
                                 format_size(used))};
    }
  }
  return least;
}

std::optional<int> cpu_quota(const fs::path& root) {
  std::optional<int> tightest;
  const auto consider = [&](std::optional<int64_t> quota, std::optional<int64_t> period) {
    if (quota.value_or(0) <= 0 || period.value_or(0) <= 0) return;
    // The quota is rounded down, because one thread too many gets all threads throttled at every
    // barrier.
    const int cores = static_cast<int>(std::clamp<int64_t>(*quota / *period, 1, 1 << 20));
    tightest = std::min(cores, tightest.value_or(cores));
  };
  for (const fs::path& folder : cgroup_folders(root, "cpu")) {
    consider(read_number(folder / "cpu.cfs_quota_us"), read_number(folder / "cpu.cfs_period_us"));
    const std::string unified = read_if_present(folder / "cpu.max");
    if (const auto fields = split(trim(unified), ' '); fields.size() == 2) {
      consider(parse_integer(fields[0]), parse_integer(fields[1]));
    }
  }
  return tightest;
}

}  // namespace shardfit
