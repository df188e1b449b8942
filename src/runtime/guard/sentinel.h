#pragma once

#include <array>
#include <memory>
#include <vector>

#include "base/faults.h"
#include "device/device.h"
#include "plan/devices.h"

namespace shardfit {

/// What a guard keeps on one device: a product with a known answer, totals of checksums, and room
/// for patterns. That is about 40 KiB, beside the plan's arena.
class Sentinel {
 public:
  static constexpr size_t kPatternFloats = 4096;
  /// Of the patterns that test one link, in turn. A size comes twice, to show data that is stale.
  static constexpr std::array<size_t, 4> kPatternSizes = {kPatternFloats, kPatternFloats, 67, 1};

  Sentinel(Device& device, const DeviceName& name, size_t totals);

  Region outbox(size_t floats) const { return outbox_.part(0, floats * sizeof(float)); }
  Region inbox(size_t floats) const { return inbox_.part(0, floats * sizeof(float)); }

  /// Both ends of a transfer give the same `serial`, so transfers cannot make up for each other.
  void add_checksum(const Region& region, uint64_t serial, size_t total);
  /// Waits for the device, has it multiply, and reads the totals. A wrong product is a finding.
  void inspect(Findings& findings);
  /// As the last `inspect` found it.
  uint64_t total(size_t index) const { return found_[index]; }

 private:
  static constexpr int64_t kWidth = 64;
  static constexpr int64_t kInputs = 4;  // They take turns, so an old product is a wrong one.
  using Row = std::array<float, kWidth>;

  Device& device_;
  DeviceName name_;
  Region outbox_;
  Region inbox_;
  Region results_;  // The totals, then the product.
  std::unique_ptr<Program> program_;
  std::array<Row, kInputs> answers_{};
  std::vector<uint64_t> found_;
  int64_t turn_ = 0;
};

/// Adds the finding for a link that has delivered other data than it was given. `what` names that.
void add_bad_link(Findings& findings, const DeviceName& from, const DeviceName& to,
                  std::string_view what);

}  // namespace shardfit
