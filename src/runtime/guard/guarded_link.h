#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "runtime/guard/sentinel.h"
#include "runtime/rig.h"

namespace shardfit {

/// A rank's link, with a checksum of all that passes. All ranks call `test` and `check` together,
/// and the one that finds a fault throws the FaultError.
class GuardedLink final : public Link {
 public:
  GuardedLink(std::unique_ptr<Link> link, Post post);

  void sum(const Region& in, const Region& out) override;
  void send(int to, const Region& region) override;
  void receive(int from, const Region& region) override;

  /// Sums changing patterns in each stage, and sends them to the next.
  void test();
  /// Each device must multiply rightly, and each stage add a pattern rightly. The ranks of a stage
  /// must have had the same sums so far, and have received what was sent to them.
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
  /// The link into the first rank whose report is amiss.
  std::optional<std::pair<int, int>> suspects() const;

  std::unique_ptr<Link> link_;
  Post post_;
  Sentinel sentinel_;
  std::array<uint64_t, kTotals> serials_{};
  uint64_t sums_tested_ = 0;
  std::vector<float> pattern_;
  std::vector<Report> reports_;
};

}  // namespace shardfit
