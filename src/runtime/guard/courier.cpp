#include "runtime/guard/courier.h"

#include "device/blocking.h"
#include "runtime/guard/pattern.h"

namespace shardfit {

std::set<Courier::Way> Courier::ways_of(const Placement& placement) {
  std::set<Way> ways;
  for (const Phase phase : {Phase::decode, Phase::prefill}) {
    int before = placement.units.front().device_for(phase);
    for (const UnitPlacement& home : placement.units) {
      const int runner = home.device_for(phase);
      for (const int source : {before, home.stored_on()}) {
        if (source != runner && source != UnitPlacement::kOnDisk) ways.emplace(source, runner);
      }
      if (placement.config.training && before != runner) ways.emplace(runner, before);
      before = runner;
    }
  }
  return ways;
}

Courier::Courier(std::span<const std::unique_ptr<Device>> devices,
                 std::span<const DeviceBudget> named, const std::set<Way>& ways,
                 const Precautions& precautions)
    : devices_(devices) {
  for (const DeviceBudget& device : named) names_.push_back(device.name);
  for (const Way& way : ways) {
    const bool is_staged = precautions.detours.contains({name(way.first), name(way.second)});
    lanes_.emplace(way, Lane{lanes_.size(), is_staged});
    if (is_staged) staged_.resize(Transport::kFragmentBytes);
  }
  if (!precautions.checks) return;
  for (int index = 0; index < std::ssize(devices); ++index) {
    if (devices[index]) sentinels_.try_emplace(index, *devices[index], name(index), ways.size());
  }
}

void Courier::carry(Way way, const Region& from, const Region& to) {
  Device& source = *devices_[way.first];
  Device& target = *devices_[way.second];
  if (lanes_.at(way).is_staged) {
    return for_each_fragment(from.bytes, staged_.size(), [&](uint64_t first, uint64_t bytes) {
      download_sync(source, from.part(first, bytes), std::span(staged_).first(bytes));
      upload_sync(target, std::span(staged_).first(bytes), to.part(first, bytes));
    });
  }
  target.await(Queue::copy, source.record(Queue::compute));
  target.copy(source, from, to);
  target.await(Queue::compute, target.record(Queue::copy));
}

void Courier::add_checksum(Way way, int end, const Region& region) {
  if (sentinels_.empty()) return;
  const Lane& lane = lanes_.at(way);
  sentinels_.at(end).add_checksum(region, lane.copies, lane.total);
}

void Courier::transfer(Way way, const Region& from, const Region& to) {
  ++lanes_.at(way).copies;
  // This checksum comes first, because a later copy back to the source may overwrite the region.
  add_checksum(way, way.first, from);
  carry(way, from, to);
  add_checksum(way, way.second, to);
}

void Courier::lend(Way way, const Region& from, const Region& to) {
  ++lanes_.at(way).copies;
  carry(way, from, to);
  add_checksum(way, way.second, to);
  add_checksum(way, way.first, from);
}

bool Courier::carries_patterns(Way way) {
  uint64_t seed = lanes_.at(way).total * Sentinel::kPatternSizes.size();
  for (const size_t size : Sentinel::kPatternSizes) {
    const Region from = sentinels_.at(way.first).outbox(size);
    const Region to = sentinels_.at(way.second).inbox(size);
    std::vector<float> values(size);
    fill_pattern(++seed, values);
    upload_sync(*devices_[way.first], std::span(values), from);
    carry(way, from, to);
    download_sync(*devices_[way.second], to, std::span(values));
    if (!is_pattern(seed, values)) return false;
  }
  return true;
}

void Courier::test_links() {
  if (sentinels_.empty()) return;
  FaultCollector findings;
  for (const auto& [way, lane] : lanes_) {
    if (carries_patterns(way)) continue;
    add_bad_link(findings, name(way.first), name(way.second), "a test pattern");
  }
  findings.throw_if_any();
}

void Courier::check() {
  if (sentinels_.empty()) return;
  FaultCollector findings;
  for (auto& [index, sentinel] : sentinels_) sentinel.inspect(findings);
  findings.throw_if_any();  // The checksums of a device that miscomputes prove nothing.
  for (const auto& [way, lane] : lanes_) {
    if (sentinels_.at(way.first).total(lane.total) == sentinels_.at(way.second).total(lane.total))
      continue;
    add_bad_link(findings, name(way.first), name(way.second), "a transfer");
  }
  findings.throw_if_any();
}

}  // namespace shardfit
