#include "runtime/guard/guarded_link.h"

#include <algorithm>

#include "device/blocking.h"
#include "runtime/guard/pattern.h"

namespace shardfit {

GuardedLink::GuardedLink(std::unique_ptr<Communicator> link, Post post)
    : link_(std::move(link)),
      post_(std::move(post)),
      sentinel_(post_.device, post_.names[post_.rank()], kTotals),
      pattern_(Sentinel::kPatternFloats),
      reports_(post_.rank() == 0 ? post_.grid.ranks() : 1) {}

void GuardedLink::count(Total total, const Region& region) {
  sentinel_.add_checksum(region, ++serials_[total], total);
}

void GuardedLink::all_reduce(const Region& in, const Region& out) {
  link_->all_reduce(in, out);
  count(summed, out);
}

void GuardedLink::send(int to, const Region& region) {
  link_->send(to, region);
  count(sent, region);
}

void GuardedLink::receive(int from, const Region& region) {
  link_->receive(from, region);
  count(received, region);
}

// For each element, one rank contributes the pattern and the others contribute zeros, so the sum is
// exact. The contributing rank rotates.
bool GuardedLink::adds_pattern(size_t size) {
  const Range group = post_.group();
  if (group.size() == 1) return true;
  const uint64_t seed = ++sums_tested_;
  const std::span<float> values = std::span(pattern_).first(size);
  for (size_t i = 0; i < size; ++i) {
    const bool is_own = group.begin + static_cast<int64_t>(i + seed) % group.size() == post_.rank();
    values[i] = is_own ? pattern_at(seed, i) : 0;
  }
  upload_sync(post_.device, values, sentinel_.outbox(size));
  link_->all_reduce(sentinel_.outbox(size), sentinel_.inbox(size));
  download_sync(post_.device, sentinel_.inbox(size), values);
  return is_pattern(seed, values);
}

void GuardedLink::test_between(int from, int to) {
  if (from == to || (post_.rank() != from && post_.rank() != to)) return;
  uint64_t seed = scrambled(from, to);
  for (const size_t size : Sentinel::kPatternSizes) {
    const std::span<float> values = std::span(pattern_).first(size);
    fill_pattern(++seed, values);
    if (post_.rank() == from) {
      upload_sync(post_.device, values, sentinel_.outbox(size));
      link_->send(to, sentinel_.outbox(size));
      continue;
    }
    link_->receive(from, sentinel_.inbox(size));
    download_sync(post_.device, sentinel_.inbox(size), values);
    if (!is_pattern(seed, values)) blame(from, to, "a test pattern");
  }
}

void GuardedLink::blame(int from, int to, std::string_view what) const {
  // A call that another rank's failure cut short leaves garbage, so that failure is reported first.
  post_.transport.check();
  FaultCollector findings;
  add_bad_link(findings, post_.names[from], post_.names[to], what);
  findings.throw_if_any();
}

void GuardedLink::test() {
  const int rank = post_.rank();
  const int tp = post_.grid.tp;
  if (rank >= tp) test_between(rank - tp, rank);
  if (rank + tp < post_.grid.ranks()) test_between(rank, rank + tp);

  bool adds_rightly = true;
  for (int turn = 0; turn < tp; ++turn) adds_rightly &= adds_pattern(Sentinel::kPatternFloats);
  for (const size_t size : Sentinel::kPatternSizes) adds_rightly &= adds_pattern(size);
  if (post_.transport.first_error(adds_rightly ? "" : "a wrong sum").empty()) return;

  // Pairs are tested only after a failure, because NCCL allocates memory for each pair. All ranks
  // use the same order, so they cannot deadlock.
  const auto first = static_cast<int>(post_.group().begin);
  for (int from = first; from < first + tp; ++from) {
    for (int to = first; to < first + tp; ++to) test_between(from, to);
  }
  post_.device.record(Queue::compute).wait();
  const std::string wrong = post_.transport.first_error(adds_rightly ? "" : std::to_string(rank));
  if (wrong == std::to_string(rank)) blame(first + (rank + tp - 1) % tp, rank, "a test sum");
  // This barrier holds every rank until that error arrives.
  post_.transport.first_error("");
}

std::optional<std::pair<int, int>> GuardedLink::suspects() const {
  const int tp = post_.grid.tp;
  for (int rank = 0; rank < post_.grid.ranks(); ++rank) {
    const Report& report = reports_[rank];
    if (rank >= tp && report.totals[received] != reports_[rank - tp].totals[sent]) {
      return std::pair(rank - tp, rank);
    }
    const int first = rank - rank % tp;
    const auto agreeing = std::ranges::count_if(
        std::span(reports_).subspan(first, tp),
        [&](const Report& other) { return other.totals[summed] == report.totals[summed]; });
    if (report.adds_rightly == 0 || 2 * agreeing <= tp) {
      return std::pair(first + (rank + tp - 1) % tp, rank);
    }
  }
  return std::nullopt;
}

void GuardedLink::check() {
  constexpr size_t kSmallSum = 64;
  FaultCollector findings;
  sentinel_.inspect(findings);
  findings.throw_if_any();
  reports_.front() = {{sentinel_.total(summed), sentinel_.total(sent), sentinel_.total(received)},
                      adds_pattern(kSmallSum) ? 1U : 0U};

  Transport& transport = post_.transport;
  const auto report = [&](size_t rank) {
    return std::as_writable_bytes(std::span(reports_).subspan(rank, 1));
  };
  if (post_.rank() != 0) transport.send(0, report(0));
  for (int rank = 1; rank < std::ssize(reports_); ++rank) transport.receive(rank, report(rank));
  const auto suspected = post_.rank() == 0 ? suspects() : std::nullopt;
  bool is_amiss = suspected.has_value();
  transport.broadcast(std::as_writable_bytes(std::span(&is_amiss, 1)));
  if (!is_amiss) return;

  // A corrupted all-reduce does not show which rank's input was damaged. Test patterns do, if the
  // fault persists.
  test();
  if (suspected) blame(suspected->first, suspected->second, "a transfer");
}

}  // namespace shardfit
