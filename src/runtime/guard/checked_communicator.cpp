#include "runtime/guard/checked_communicator.h"

#include <algorithm>

#include "device/blocking.h"
#include "runtime/guard/pattern.h"

namespace shardfit {

CheckedCommunicator::CheckedCommunicator(std::unique_ptr<Communicator> communicator,
                                         RankContext context)
    : communicator_(std::move(communicator)),
      context_(std::move(context)),
      canary_(context_.device, context_.device_names[context_.rank()], kChecksumKinds),
      pattern_(Canary::kPatternFloats),
      reports_(context_.rank() == 0 ? context_.mesh.ranks() : 1) {}

void CheckedCommunicator::add_checksum(ChecksumKind kind, const Region& region) {
  canary_.add_checksum(region, ++serials_[kind], kind);
}

void CheckedCommunicator::all_reduce(const Region& in, const Region& out) {
  communicator_->all_reduce(in, out);
  add_checksum(reduced, out);
}

void CheckedCommunicator::send(int to, const Region& region) {
  communicator_->send(to, region);
  add_checksum(sent, region);
}

void CheckedCommunicator::receive(int from, const Region& region) {
  communicator_->receive(from, region);
  add_checksum(received, region);
}

// For each element, one rank contributes the pattern and the others contribute zeros, so the sum is
// exact. The contributing rank rotates.
bool CheckedCommunicator::test_all_reduce(size_t size) {
  const Range group = context_.group();
  if (group.size() == 1) return true;
  const uint64_t seed = ++all_reduce_tests_;
  const std::span<float> values = std::span(pattern_).first(size);
  for (size_t i = 0; i < size; ++i) {
    const bool is_own =
        group.begin + static_cast<int64_t>(i + seed) % group.size() == context_.rank();
    values[i] = is_own ? pattern_at(seed, i) : 0;
  }
  upload_sync(context_.device, values, canary_.send_buffer(size));
  communicator_->all_reduce(canary_.send_buffer(size), canary_.receive_buffer(size));
  download_sync(context_.device, canary_.receive_buffer(size), values);
  return is_pattern(seed, values);
}

void CheckedCommunicator::test_send(int from, int to) {
  if (from == to || (context_.rank() != from && context_.rank() != to)) return;
  uint64_t seed = hash_bits(from, to);
  for (const size_t size : Canary::kPatternSizes) {
    const std::span<float> values = std::span(pattern_).first(size);
    fill_pattern(++seed, values);
    if (context_.rank() == from) {
      upload_sync(context_.device, values, canary_.send_buffer(size));
      communicator_->send(to, canary_.send_buffer(size));
      continue;
    }
    communicator_->receive(from, canary_.receive_buffer(size));
    download_sync(context_.device, canary_.receive_buffer(size), values);
    if (!is_pattern(seed, values)) throw_bad_link(from, to, "a test pattern");
  }
}

void CheckedCommunicator::throw_bad_link(int from, int to, std::string_view what) const {
  // A call that another rank's failure cut short leaves garbage, so that failure is reported first.
  context_.transport.check();
  FaultCollector findings;
  add_bad_link(findings, context_.device_names[from], context_.device_names[to], what);
  findings.throw_if_any();
}

void CheckedCommunicator::test_links() {
  const int rank = context_.rank();
  const int tp = context_.mesh.tp;
  if (rank >= tp) test_send(rank - tp, rank);
  if (rank + tp < context_.mesh.ranks()) test_send(rank, rank + tp);

  bool all_reduce_ok = true;
  for (int round = 0; round < tp; ++round) all_reduce_ok &= test_all_reduce(Canary::kPatternFloats);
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

std::optional<std::pair<int, int>> CheckedCommunicator::find_suspect_link() const {
  const int tp = context_.mesh.tp;
  for (int rank = 0; rank < context_.mesh.ranks(); ++rank) {
    const Report& report = reports_[rank];
    if (rank >= tp && report.checksums[received] != reports_[rank - tp].checksums[sent]) {
      return std::pair(rank - tp, rank);
    }
    const int first = rank - rank % tp;
    const auto agreeing = std::ranges::count_if(
        std::span(reports_).subspan(first, tp),
        [&](const Report& other) { return other.checksums[reduced] == report.checksums[reduced]; });
    if (report.all_reduce_ok == 0 || 2 * agreeing <= tp) {
      return std::pair(first + (rank + tp - 1) % tp, rank);
    }
  }
  return std::nullopt;
}

void CheckedCommunicator::verify() {
  constexpr size_t kSmallPatternFloats = 64;
  FaultCollector findings;
  canary_.run_check(findings);
  findings.throw_if_any();
  reports_.front() = {
      {canary_.checksum(reduced), canary_.checksum(sent), canary_.checksum(received)},
      test_all_reduce(kSmallPatternFloats) ? 1U : 0U};

  Transport& transport = context_.transport;
  const auto report = [&](size_t rank) {
    return std::as_writable_bytes(std::span(reports_).subspan(rank, 1));
  };
  if (context_.rank() != 0) transport.send(0, report(0));
  for (int rank = 1; rank < std::ssize(reports_); ++rank) transport.receive(rank, report(rank));
  const auto suspected = context_.rank() == 0 ? find_suspect_link() : std::nullopt;
  bool has_mismatch = suspected.has_value();
  transport.broadcast(std::as_writable_bytes(std::span(&has_mismatch, 1)));
  if (!has_mismatch) return;

  // A corrupted all-reduce does not show which rank's input was damaged. Test patterns do, if the
  // fault persists.
  test_links();
  if (suspected) throw_bad_link(suspected->first, suspected->second, "a transfer");
}

}  // namespace shardfit
