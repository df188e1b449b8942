// Copies between the devices that share a model's layers, and detects bad copies and devices.
#pragma once

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "runtime/env.h"
#include "runtime/guard/canary.h"

namespace shardfit {

/// Makes every copy between the devices of one process. With checks enabled, it takes a checksum of
/// each copy at both ends, and keeps a `Canary` on each device.
class CheckedCopier {
 public:
  /// The source and the target, as indices into the list of devices.
  using DevicePair = std::pair<int, int>;

  /// Returns the pairs between which a placement copies activations, gradients or weights.
  static std::set<DevicePair> pairs_of(const Placement& placement);

  /// The devices must outlive this object. An unused device may be null.
  CheckedCopier(std::span<const std::unique_ptr<Device>> devices,
                std::span<const DeviceBudget> budgets, const std::set<DevicePair>& pairs,
                const CheckConfig& checks);

  const DeviceName& name(int device) const { return names_[device]; }

  // Both `transfer` and `stream_weights` copy after the source's queued work has finished. Later
  // work on the target waits for the copy.
  void transfer(DevicePair pair, const Region& from, const Region& to);
  /// Copies data that never changes at the source, so the source can compute its checksum during
  /// the copy.
  void stream_weights(DevicePair pair, const Region& from, const Region& to);

  // The two checks below throw a FaultError. They do nothing unless `CheckConfig::enabled` is set.
  /// Sends test patterns between every pair.
  void test_links();
  /// Synchronizes all devices. Checks that each computes a known matmul correctly, and that every
  /// copy so far was exact.
  void verify();

 private:
  struct PairState {
    size_t checksum_index = 0;  ///< The same in the canaries of both devices.
    bool is_staged = false;
    uint64_t copies = 0;
  };

  void enqueue_copy(DevicePair pair, const Region& from, const Region& to);
  void add_checksum(DevicePair pair, int device, const Region& region);
  bool passes_pattern_test(DevicePair pair);

  std::span<const std::unique_ptr<Device>> devices_;
  std::vector<DeviceName> names_;
  std::map<DevicePair, PairState> pair_states_;
  std::map<int, Canary> canaries_;
  std::vector<std::byte> staging_buffer_;
};

}  // namespace shardfit
