#include "runtime/guard/checked_copier.h"

#include "device/blocking.h"

namespace shardfit {

std::set<CheckedCopier::DevicePair> CheckedCopier::pairs_of(const Placement& placement) {
  std::set<DevicePair> pairs;
  for (const Phase phase : {Phase::decode, Phase::prefill}) {
    int previous = placement.units.front().device_for(phase);
    for (const UnitPlacement& unit_placement : placement.units) {
      const int compute_device = unit_placement.device_for(phase);
      for (const int source : {previous, unit_placement.stored_on()}) {
        if (source != compute_device && source != UnitPlacement::kOnDisk)
          pairs.emplace(source, compute_device);
      }
      if (placement.config.training && previous != compute_device)
        pairs.emplace(compute_device, previous);
      previous = compute_device;
    }
  }
  return pairs;
}

CheckedCopier::CheckedCopier(std::span<const std::unique_ptr<Device>> devices,
                             std::span<const DeviceBudget> budgets,
                             const std::set<DevicePair>& pairs, const CheckConfig& checks)
    : devices_(devices) {
  for (const DeviceBudget& device : budgets) names_.push_back(device.name);
  for (const DevicePair& pair : pairs) {
    const bool is_staged = checks.staged_links.contains({name(pair.first), name(pair.second)});
    pair_states_.emplace(pair, PairState{pair_states_.size(), is_staged});
    if (is_staged) staging_buffer_.resize(Transport::kFragmentBytes);
  }
  if (!checks.enabled) return;
  for (int index = 0; index < std::ssize(devices); ++index) {
    if (devices[index]) canaries_.try_emplace(index, *devices[index], name(index), pairs.size());
  }
}

void CheckedCopier::enqueue_copy(DevicePair pair, const Region& from, const Region& to) {
  Device& source = *devices_[pair.first];
  Device& target = *devices_[pair.second];
  if (pair_states_.at(pair).is_staged) {
    return for_each_fragment(
        from.bytes, staging_buffer_.size(), [&](uint64_t first, uint64_t bytes) {
          download_sync(source, from.part(first, bytes), std::span(staging_buffer_).first(bytes));
          upload_sync(target, std::span(staging_buffer_).first(bytes), to.part(first, bytes));
        });
  }
  target.await(Queue::copy, source.record(Queue::compute));
  target.copy(source, from, to);
  target.await(Queue::compute, target.record(Queue::copy));
}

void CheckedCopier::add_checksum(DevicePair pair, int device, const Region& region) {
  if (canaries_.empty()) return;
  const PairState& state = pair_states_.at(pair);
  canaries_.at(device).add_checksum(region, state.copies, state.checksum_index);
}

void CheckedCopier::transfer(DevicePair pair, const Region& from, const Region& to) {
  ++pair_states_.at(pair).copies;
  // This checksum comes first, because a later copy back to the source may overwrite the region.
  add_checksum(pair, pair.first, from);
  enqueue_copy(pair, from, to);
  add_checksum(pair, pair.second, to);
}

void CheckedCopier::stream_weights(DevicePair pair, const Region& from, const Region& to) {
  ++pair_states_.at(pair).copies;
  enqueue_copy(pair, from, to);
  add_checksum(pair, pair.second, to);
  add_checksum(pair, pair.first, from);
}

bool CheckedCopier::passes_pattern_test(DevicePair pair) {
  uint64_t seed = pair_states_.at(pair).checksum_index * Canary::kPatternSizes.size();
  Canary& source = canaries_.at(pair.first);
  Canary& target = canaries_.at(pair.second);
  for (const size_t size : Canary::kPatternSizes) {
    enqueue_copy(pair, source.write_pattern(++seed, size), target.receive_buffer(size));
    if (!target.has_pattern(seed, size)) return false;
  }
  return true;
}

void CheckedCopier::test_links() {
  if (canaries_.empty()) return;
  FaultCollector findings;
  for (const auto& [pair, state] : pair_states_) {
    if (passes_pattern_test(pair)) continue;
    add_bad_link(findings, name(pair.first), name(pair.second), "a test pattern");
  }
  findings.throw_if_any();
}

void CheckedCopier::verify() {
  if (canaries_.empty()) return;
  FaultCollector findings;
  for (auto& [index, canary] : canaries_) canary.run_check(findings);
  findings.throw_if_any();  // The checksums of a device that miscomputes prove nothing.
  for (const auto& [pair, state] : pair_states_) {
    if (canaries_.at(pair.first).checksum(state.checksum_index) ==
        canaries_.at(pair.second).checksum(state.checksum_index))
      continue;
    add_bad_link(findings, name(pair.first), name(pair.second), "a transfer");
  }
  findings.throw_if_any();
}

}  // namespace shardfit
