#pragma once

#include <cmath>
#include <map>

#include "base/json.h"
#include "plan/devices.h"

namespace shardfit {

struct Speed {
  double read_bytes_per_second = 0;
  double flops = 0;
};

/// The way between two ranks.
struct Wire {
  double latency = 0;
  double bytes_per_second = HUGE_VAL;
};

/// The speeds that the cost model assumes. They come from a fixed table, so that a plan does not
/// change with the load on the machine.
class Hardware {
 public:
  Hardware() = default;
  /// Replaces the table's entries with those that the document gives.
  explicit Hardware(const JsonField& document);

  Speed speed(const DeviceName& device, int threads) const;
  double link_bytes_per_second(const DeviceName& from, const DeviceName& to) const;
  double disk_bytes_per_second() const { return disk_bytes_per_second_; }
  Wire wire(const Seat& from, const Seat& to) const;

  bool has_speed_of(const DeviceName& device) const { return speeds_.contains(device); }
  /// With a share of the host as one of `sharers` that work at once, on `threads` in all.
  Hardware shared(const DeviceName& share, int sharers, int threads) const;

 private:
  std::map<DeviceName, Speed> speeds_;
  std::map<std::pair<DeviceName, DeviceName>, double> links_;
  double disk_bytes_per_second_ = 3e9;
  double network_bytes_per_second_ = 1.25e9;
};

}  // namespace shardfit
