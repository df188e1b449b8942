// Says where one placement unit is stored and where it runs.
#pragma once

#include <vector>

namespace shardfit {

/// A forward call with many tokens counts as prefill, and a call with few tokens as decode.
enum class Phase { decode, prefill };

/// Devices are indices into `Placement::devices`.
struct Home {
  static constexpr int kSame = -1;
  static constexpr int kOnDisk = -2;

  int device = -1;        ///< The device that decodes the unit and holds its KV cache.
  bool streamed = false;  ///< Whether the weights are read from disk on each use.
  /// For CPU offload, the host device that holds the weights. They are copied to `device` on each
  /// use.
  int lender = kSame;
  /// A different device that runs prefill. The unit's KV cache is copied to it for that.
  int prefill = kSame;

  int store() const { return streamed ? kOnDisk : lender == kSame ? device : lender; }
  int runner(Phase phase) const {
    return phase == Phase::prefill && prefill != kSame ? prefill : device;
  }
  bool runs_on(int some) const { return some == device || some == prefill; }
  bool uses(int some) const { return runs_on(some) || some == lender; }
  bool operator==(const Home&) const = default;
};

/// One `UnitPlacement` for each unit of the graph.
using Assignment = std::vector<Home>;

}  // namespace shardfit
