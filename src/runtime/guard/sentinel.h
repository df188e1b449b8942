// The state that the run-time checks keep on each device.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "base/faults.h"
#include "device/device.h"
#include "plan/devices.h"

namespace shardfit {

/// Holds a matmul with a known answer, running checksums, and buffers for test patterns on one
/// device. These take about 40 KiB outside the planned arena.
class Sentinel {
 public:
  static constexpr size_t kPatternFloats = 4096;
  /// Sizes, in floats, of the patterns that test one link. One size repeats, to expose stale data.
  static constexpr std::array<size_t, 4> kPatternSizes = {kPatternFloats, kPatternFloats, 67, 1};

  Sentinel(Device& device, const DeviceName& name, size_t totals);

  Region outbox(size_t floats) const { return outbox_.part(0, floats * sizeof(float)); }
  Region inbox(size_t floats) const { return inbox_.part(0, floats * sizeof(float)); }

  /// Adds the region to the running checksum at `index`. Both ends of a transfer pass the same
  /// `serial`, which weights the checksum so that errors in two transfers cannot cancel out.
  void add_checksum(const Region& region, uint64_t serial, size_t total);
  /// Runs the known matmul, synchronizes the device and downloads the checksums. Adds a finding if
  /// the matmul's result is wrong.
  void inspect(FaultCollector& findings);
  /// Returns a checksum as of the last `run_check`.
  uint64_t total(size_t index) const { return found_[index]; }

 private:
  static constexpr int64_t kWidth = 64;
  // The inputs rotate, so a stale result counts as wrong.
  static constexpr int64_t kInputs = 4;
  using Row = std::array<float, kWidth>;

  Device& device_;
  DeviceName name_;
  Region outbox_;
  Region inbox_;
  Region results_;  // The checksums, then the matmul's output.
  std::unique_ptr<Program> program_;
  std::array<Row, kInputs> answers_{};
  std::vector<uint64_t> found_;
  int64_t turn_ = 0;
};

/// Adds the finding for a link that corrupted data. `what` names the data, for the message.
void add_bad_link(FaultCollector& findings, const DeviceName& from, const DeviceName& to,
                  std::string_view what);

}  // namespace shardfit
