// A `Communicator` wrapper that detects corrupted transfers between ranks.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "runtime/guard/sentinel.h"
#include "runtime/rig.h"

namespace shardfit {

/// Takes a checksum of all data that passes through a rank's communicator. All ranks must call
/// `test_links` and `verify` together. The rank that finds a fault throws the FaultError.
class GuardedLink final : public Communicator {
 public:
  GuardedLink(std::unique_ptr<Communicator> link, Post post);

  void all_reduce(const Region& in, const Region& out) override;
  void send(int to, const Region& region) override;
  void receive(int from, const Region& region) override;

  /// All-reduces test patterns within each pipeline stage, and sends patterns to the next stage.
  void test();
  /// Checks that each device computes a known matmul and each stage all-reduces a test pattern
  /// correctly. Also checks that the ranks of a stage have had identical all-reduce results so far,
  /// and that each rank received what was sent to it.
  void check();

 private:
  enum Total { summed, sent, received };
  static constexpr size_t kTotals = 3;
  struct Report {
    std::array<uint64_t, kTotals> totals{};
    uint64_t adds_rightly = 0;
  };

  void count(Total total, const Region& region);
  bool adds_pattern(size_t size);
  void test_between(int from, int to);
  void blame(int from, int to, std::string_view what) const;
  /// Returns the link (from, to) into the first rank whose report shows a mismatch.
  std::optional<std::pair<int, int>> suspects() const;

  std::unique_ptr<Communicator> link_;
  Post post_;
  Sentinel sentinel_;
  std::array<uint64_t, kTotals> serials_{};
  uint64_t sums_tested_ = 0;
  std::vector<float> pattern_;
  std::vector<Report> reports_;
};

}  // namespace shardfit
