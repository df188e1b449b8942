#pragma once

#include <vector>

namespace shardfit {

/// Forward calls of many tokens are prefill, and those of few are decode.
enum class Phase { decode, prefill };

/// Where a unit's weights lie and where it runs, as places in a list of devices.
struct Home {
  static constexpr int kSame = -1;
  static constexpr int kOnDisk = -2;

  int device = -1;        ///< It decodes there, and its cache lies there.
  bool streamed = false;  ///< Its weights come from disk for each use.
  int lender = kSame;     ///< A host device that holds the weights, and lends them for each use.
  int prefill = kSame;    ///< A device that takes prefill, and borrows the cache for it.

  int store() const { return streamed ? kOnDisk : lender == kSame ? device : lender; }
  int runner(Phase phase) const {
    return phase == Phase::prefill && prefill != kSame ? prefill : device;
  }
  bool runs_on(int some) const { return some == device || some == prefill; }
  bool uses(int some) const { return runs_on(some) || some == lender; }
  bool operator==(const Home&) const = default;
};

/// A home for each unit.
using Assignment = std::vector<Home>;

}  // namespace shardfit
