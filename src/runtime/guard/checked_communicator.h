// A `Communicator` wrapper that detects corrupted transfers between ranks.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "runtime/env.h"
#include "runtime/guard/canary.h"

namespace shardfit {

/// Takes a checksum of all data that passes through a rank's communicator. All ranks must call
/// `test_links` and `verify` together. The rank that finds a fault throws the FaultError.
class CheckedCommunicator final : public Communicator {
 public:
  CheckedCommunicator(std::unique_ptr<Communicator> communicator, RankContext context);

  void all_reduce(const Region& in, const Region& out) override;
  void send(int to, const Region& region) override;
  void receive(int from, const Region& region) override;

  /// All-reduces test patterns within each pipeline stage, and sends patterns to the next stage.
  void test_links();
  /// Checks that each device computes a known matmul and each stage all-reduces a test pattern
  /// correctly. Also checks that the ranks of a stage have had identical all-reduce results so far,
  /// and that each rank received what was sent to it.
  void verify();

 private:
  enum ChecksumKind { reduced, sent, received };
  static constexpr size_t kChecksumKinds = 3;
  struct Report {
    std::array<uint64_t, kChecksumKinds> checksums{};
    uint64_t all_reduce_ok = 0;
  };

  void add_checksum(ChecksumKind kind, const Region& region);
  bool test_all_reduce(size_t size);
  void test_send(int from, int to);
  void throw_bad_link(int from, int to, std::string_view what) const;
  /// Returns the link (from, to) into the first rank whose report shows a mismatch.
  std::optional<std::pair<int, int>> find_suspect_link() const;

  std::unique_ptr<Communicator> communicator_;
  RankContext context_;
  Canary canary_;
  std::array<uint64_t, kChecksumKinds> serials_{};
  uint64_t all_reduce_tests_ = 0;
  std::vector<float> pattern_;
  std::vector<Report> reports_;
};

}  // namespace shardfit
