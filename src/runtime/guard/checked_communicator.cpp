#include "runtime/guard/checked_communicator.h"

#include <algorithm>
#include <optional>

#include "runtime/guard/canary.h"

namespace shardfit {
namespace {

class CheckedCommunicator final : public Communicator {
 public:
  CheckedCommunicator(std::unique_ptr<Communicator> communicator, RankContext context)
      : communicator_(std::move(communicator)),
        context_(std::move(context)),
        canary_(context_.device, context_.device_names[context_.rank()], kChecksumKinds),
        reports_(context_.rank() == 0 ? context_.mesh.ranks() : 1) {}

  void all_reduce(const Region& in, const Region& out) override {
    communicator_->all_reduce(in, out);
    add_checksum(reduced, out);
  }

  void send(int to, const Region& region) override {
    communicator_->send(to, region);
    add_checksum(sent, region);
  }

  void receive(int from, const Region& region) override {
    communicator_->receive(from, region);
    add_checksum(received, region);
  }

  /// All-reduces test patterns within each pipeline stage, and sends patterns to the next stage.
  void test_links() {
    const int rank = context_.rank();
    const int tp = context_.mesh.tp;
    if (rank >= tp) test_send(rank - tp, rank);
    if (rank + tp < context_.mesh.ranks()) test_send(rank, rank + tp);

    bool all_reduce_ok = true;
    for (int round = 0; round < tp; ++round)
      all_reduce_ok &= test_all_reduce(Canary::kPatternFloats);
    for (const size_t size : Canary::kPatternSizes) all_reduce_ok &= test_all_reduce(size);
    if (context_.transport.first_error(all_reduce_ok ? "" : "a wrong all-reduce").empty()) return;

    // Pairs are tested only after a failure, because NCCL allocates memory for each pair. All ranks
    // use the same order, so they cannot deadlock.
    const auto first = static_cast<int>(context_.group().begin);
    for (int from = first; from < first + tp; ++from) {
      for (int to = first; to < first + tp; ++to) test_send(from, to);
    }
    context_.device.record(Queue::compute).wait();
    const std::string failed_rank =
        context_.transport.first_error(all_reduce_ok ? "" : std::to_string(rank));
    if (failed_rank == std::to_string(rank))
      throw_bad_link(first + (rank + tp - 1) % tp, rank, "a test all-reduce");
    // This barrier holds every rank until that error arrives.
    context_.transport.first_error("");
  }

  /// Checks that each device computes a known matmul and each stage all-reduces a test pattern
  /// correctly. Also checks that the ranks of a stage have had identical all-reduce results so far,
  /// and that each rank received what was sent to it.
  void verify() override {
    constexpr size_t kSmallPatternFloats = 64;
    FaultCollector findings;
    canary_.run_check(findings);
    findings.throw_if_any();
    reports_.front() = {
        {canary_.checksum(reduced), canary_.checksum(sent), canary_.checksum(received)},
        test_all_reduce(kSmallPatternFloats) ? 1U : 0U};

    Transport& transport = context_.transport;
    if (context_.rank() != 0) transport.send(0, as_message(reports_.front()));
    for (int rank = 1; rank < std::ssize(reports_); ++rank)
      transport.receive(rank, as_message(reports_[rank]));
    const auto suspected = context_.rank() == 0 ? find_suspect_link() : std::nullopt;
    bool has_mismatch = suspected.has_value();
    transport.broadcast(as_message(has_mismatch));
    if (!has_mismatch) return;

    // A corrupted all-reduce does not show which rank's input was damaged. Test patterns do, if the
    // fault persists.
    test_links();
    if (suspected) throw_bad_link(suspected->first, suspected->second, "a transfer");
  }

 private:
  enum ChecksumKind { reduced, sent, received };
  static constexpr size_t kChecksumKinds = 3;
  struct Report {
    std::array<uint64_t, kChecksumKinds> checksums{};
    uint64_t all_reduce_ok = 0;
  };

  void add_checksum(ChecksumKind kind, const Region& region) {
    canary_.add_checksum(region, ++serials_[kind], kind);
  }

  // The seed changes with each test, so the rank that contributes each element rotates.
  bool test_all_reduce(size_t size) {
    const Range group = context_.group();
    if (group.size() == 1) return true;
    const uint64_t seed = ++all_reduce_tests_;
    communicator_->all_reduce(
        canary_.write_pattern(seed, size, context_.rank() - group.begin, group.size()),
        canary_.receive_buffer(size));
    return canary_.has_pattern(seed, size);
  }

  void test_send(int from, int to) {
    if (from == to || (context_.rank() != from && context_.rank() != to)) return;
    uint64_t seed = hash_bits(from, to);
    for (const size_t size : Canary::kPatternSizes) {
      ++seed;
      if (context_.rank() == from) {
        communicator_->send(to, canary_.write_pattern(seed, size));
        continue;
      }
      communicator_->receive(from, canary_.receive_buffer(size));
      if (!canary_.has_pattern(seed, size)) throw_bad_link(from, to, "a test pattern");
    }
  }

  void throw_bad_link(int from, int to, std::string_view what) const {
    // A call that another rank's failure cut short leaves garbage, so that failure is reported
    // first.
    context_.transport.check();
    FaultCollector findings;
    add_bad_link(findings, context_.device_names[from], context_.device_names[to], what);
    findings.throw_if_any();
  }

  /// Returns the link (from, to) into the first rank whose report shows a mismatch.
  std::optional<std::pair<int, int>> find_suspect_link() const {
    const int tp = context_.mesh.tp;
    for (int rank = 0; rank < context_.mesh.ranks(); ++rank) {
      const Report& report = reports_[rank];
      if (rank >= tp && report.checksums[received] != reports_[rank - tp].checksums[sent]) {
        return std::pair(rank - tp, rank);
      }
      const int first = rank - rank % tp;
      const auto agreeing =
          std::ranges::count_if(std::span(reports_).subspan(first, tp), [&](const Report& other) {
            return other.checksums[reduced] == report.checksums[reduced];
          });
      if (report.all_reduce_ok == 0 || 2 * agreeing <= tp) {
        return std::pair(first + (rank + tp - 1) % tp, rank);
      }
    }
    return std::nullopt;
  }

  std::unique_ptr<Communicator> communicator_;
  RankContext context_;
  Canary canary_;
  std::array<uint64_t, kChecksumKinds> serials_{};
  uint64_t all_reduce_tests_ = 0;
  std::vector<Report> reports_;
};

}  // namespace

std::unique_ptr<Communicator> make_checked_communicator(std::unique_ptr<Communicator> communicator,
                                                        const RankContext& context) {
  auto checked = std::make_unique<CheckedCommunicator>(std::move(communicator), context);
  // A failure is raised before the communicator is destroyed, because other ranks' devices may be
  // waiting in it.
  run_collective(context.transport, [&] { checked->test_links(); });
  return checked;
}

}  // namespace shardfit
