// The speeds of devices, links and the disk, as the cost model assumes them.
#pragma once

#include <cmath>
#include <map>
#include <optional>

#include "base/json.h"
#include "plan/devices.h"

namespace shardfit {

struct DeviceSpeed {
  double read_bytes_per_second = 0;
  double flops = 0;
};

/// The latency in seconds and the bandwidth between two ranks.
struct LinkSpeed {
  double latency = 0;
  double bytes_per_second = HUGE_VAL;
};

/// The speeds come from a fixed table and not from measurement, so a plan does not change with the
/// load on the machine.
class Hardware {
 public:
  Hardware() = default;
  /// Overrides the table with the entries of a `--hardware` file.
  explicit Hardware(const JsonField& document);

  DeviceSpeed speed(const DeviceName& device, int threads) const;
  double link_bytes_per_second(const DeviceName& from, const DeviceName& to) const;
  double disk_bytes_per_second() const { return disk_bytes_per_second_.value_or(3e9); }
  bool has_disk_speed() const { return disk_bytes_per_second_.has_value(); }
  LinkSpeed link_between(const RankResources& from, const RankResources& to) const;

  bool has_speed_of(const DeviceName& device) const { return speeds_.contains(device); }
  /// Returns a copy for ranks that share the host's CPU. The device `share` gets the host's speed
  /// divided by `local_ranks`. `threads` is the total for all those ranks.
  Hardware with_host_share(const DeviceName& share, int local_ranks, int threads) const;
  /// Returns a copy for a host whose page cache holds all offloaded weights.
  Hardware with_page_cache(int threads) const;

 private:
  std::map<DeviceName, DeviceSpeed> speeds_;
  std::map<std::pair<DeviceName, DeviceName>, double> links_;
  std::optional<double> disk_bytes_per_second_;
  double network_bytes_per_second_ = 1.25e9;
};

}  // namespace shardfit
