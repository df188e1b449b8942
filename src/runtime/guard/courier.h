#pragma once

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "runtime/guard/sentinel.h"
#include "runtime/rig.h"

namespace shardfit {

/// Makes every copy between the devices of a layer split, and vouches for them and their devices.
class Courier {
 public:
  /// From one device to another, by their places in the list.
  using Way = std::pair<int, int>;

  /// The ways that a placement's activations, gradients and lent weights take.
  static std::set<Way> ways_of(const Placement& placement);

  /// A device may be null. They must outlive this.
  Courier(std::span<const std::unique_ptr<Device>> devices, std::span<const DeviceBudget> named,
          const std::set<Way>& ways, const Precautions& precautions);

  const DeviceName& name(int device) const { return names_[device]; }

  // Both take their turn after the work that the source has queued, and before that which the
  // target queues next.
  void transfer(Way way, const Region& from, const Region& to);
  /// For what never changes at the source, which can then read it while it travels.
  void lend(Way way, const Region& from, const Region& to);

  // Without `Precautions::checks` these do nothing. They throw a FaultError.
  /// Sends changing patterns along every way.
  void test_links();
  /// Waits for all devices. Each must multiply rightly, and every copy so far must have been exact.
  void check();

 private:
  struct Lane {
    size_t total = 0;  ///< At both ends.
    bool is_staged = false;
    uint64_t copies = 0;
  };

  void carry(Way way, const Region& from, const Region& to);
  void add_checksum(Way way, int end, const Region& region);
  bool carries_patterns(Way way);

  std::span<const std::unique_ptr<Device>> devices_;
  std::vector<DeviceName> names_;
  std::map<Way, Lane> lanes_;
  std::map<int, Sentinel> sentinels_;
  std::vector<std::byte> staged_;
};

}  // namespace shardfit
