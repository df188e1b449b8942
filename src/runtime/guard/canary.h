// The state that the run-time checks keep on each device.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "base/faults.h"
#include "device/device.h"
#include "plan/devices.h"

namespace shardfit {

/// Returns 32 pseudo-random bits.
constexpr uint64_t hash_bits(uint64_t seed, uint64_t index) {
  uint64_t bits = (seed << 32 ^ index) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  return (bits ^ bits >> 27) * 0x94d049bb133111eb >> 32;
}

/// Holds a matmul with a known answer, running checksums, and buffers for test patterns on one
/// device. These take about 40 KiB outside the planned arena.
class Canary {
 public:
  static constexpr size_t kPatternFloats = 4096;
  /// Sizes, in floats, of the patterns that test one link. One size repeats, to catch a link that
  /// delivers its previous data again.
  static constexpr std::array<size_t, 4> kPatternSizes = {kPatternFloats, kPatternFloats, 67, 1};

  Canary(Device& device, const DeviceName& name, size_t checksum_count);

  /// Uploads a test pattern and returns its region. For an all-reduce over `parts` ranks, each rank
  /// passes a different `part`. Each element is then nonzero on only one rank, so the sum is exact.
  Region write_pattern(uint64_t seed, size_t floats, uint64_t part = 0, uint64_t parts = 1);
  Region receive_buffer(size_t floats) const {
    return receive_buffer_.part(0, floats * sizeof(float));
  }
  /// Returns whether the receive buffer holds the whole pattern.
  bool has_pattern(uint64_t seed, size_t floats);

  /// Adds the region to the running checksum at `index`. Both ends of a transfer must pass the same
  /// `serial` number. It weights the checksum, so that errors in two transfers cannot cancel out.
  void add_checksum(const Region& region, uint64_t serial, size_t index);
  /// Runs the known matmul, synchronizes the device and downloads the checksums. Adds a fault to
  /// `findings` if the matmul's result is wrong.
  void run_check(FaultCollector& findings);
  /// Returns a checksum as of the last `run_check`.
  uint64_t checksum(size_t index) const { return host_results_[index]; }

 private:
  static constexpr int64_t kWidth = 64;
  // Checks cycle through this many inputs, so a stale result counts as wrong.
  static constexpr int64_t kInputs = 4;
  using Row = std::array<float, kWidth>;

  Device& device_;
  DeviceName name_;
  Region send_buffer_;
  Region receive_buffer_;
  Region results_;  // The checksums, then the matmul's output.
  std::unique_ptr<Program> program_;
  std::array<Row, kInputs> expected_{};
  std::vector<uint64_t> host_results_;
  std::array<float, kPatternFloats> host_pattern_{};
  int64_t next_input_ = 0;
};

/// Records that a copy between two devices was corrupted. `what` names the data, for the message.
void add_bad_link(FaultCollector& findings, const DeviceName& from, const DeviceName& to,
                  std::string_view what);

}  // namespace shardfit
