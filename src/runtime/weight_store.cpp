#include "runtime/weight_store.h"

#include "base/error.h"
#include "base/strings.h"
#include "device/local_index.h"
#include "plan/memory/staging.h"
#include "runtime/direct_reader.h"
#include "runtime/spill_file.h"

namespace shardfit {

WeightStore::WeightStore(const Graph& model, const Placement& placement, DeviceSet& devices,
                         std::vector<File> shards)
    : model_(model),
      devices_(devices),
      files_(std::move(shards)),
      slots_freed_(placement.devices.size()) {
  for (const int device : devices.used())
    slots_freed_[device].resize(devices.arena(device).stream_slots.size());
  if (model.adapter) files_.push_back(model.adapter->duplicate());
  uint64_t bytes = 0;
  for (const ParameterId id : spilled_weights(model, placement.units)) {
    spill_offsets_[id] = bytes;
    bytes += model.parameters[id].count() * stride_of(model.parameters[id]);
  }
  if (bytes > 0) files_.push_back(open_spill_file(bytes));
}

WeightStore::~WeightStore() = default;

std::vector<StoredRange> WeightStore::ranges_to_probe(const Placement& placement) const {
  constexpr uint64_t kProbeBytes = 64 * kMiB;
  constexpr uint64_t kRangeBytes = kMiB;
  std::vector<StoredRange> ranges;
  uint64_t total = 0;
  for (size_t unit = 0; unit < placement.units.size(); ++unit) {
    if (!placement.units[unit].streamed) continue;
    for (const ParameterId id : parameters_of(stored_nodes(model_.units[unit]))) {
      // Spilled weights may be unwritten, or still on their way to the disk.
      if (is_spilled(id) || model_.parameters[id].requires_grad) continue;
      for (int64_t expert = 0; expert < model_.parameters[id].count(); ++expert) {
        const StoredRange codes = find(id, Plane::codes, expert);
        for (uint64_t at = 0; at < codes.bytes; at += kRangeBytes) {
          if (total >= kProbeBytes || ranges.size() == 1024) return ranges;
          ranges.push_back(
              {codes.shard, codes.offset + at, std::min(kRangeBytes, codes.bytes - at)});
          total += ranges.back().bytes;
        }
      }
    }
  }
  return ranges;
}

bool WeightStore::should_read_directly(const Placement& placement,
                                       const MemoryProfile& profile) const {
  if (const auto given = environment("SHARDFIT_DIRECT_IO")) {
    if (*given != "0" && *given != "1") fail("SHARDFIT_DIRECT_IO is {}, not 0 or 1", quote(*given));
    return *given == "1";
  }
  const uint64_t buffer_bytes = placement.direct_read_bytes(profile);
  if (buffer_bytes == 0 || placement.offloaded_bytes(profile) <= available_memory().bytes)
    return false;
  const std::vector<StoredRange> ranges = ranges_to_probe(placement);
  return ranges.size() < 2 || time_disk(files_, ranges, buffer_bytes).prefers_direct();
}

ReadAhead::Source WeightStore::choose_reads(const Placement& placement,
                                            const MemoryProfile& profile) {
  ReadAhead::Source source{files_};
  if (!should_read_directly(placement, profile)) return source;
  // Experts are known only shortly before their use, so they must not queue behind other weights.
  std::set<DirectReader**> wanted;
  for (int unit = 0; unit <= profile.lm_head(); ++unit) {
    if (!placement.units[unit].streamed || model_.units[unit].is_embedding()) continue;
    wanted.insert(profile.is_experts(unit) ? &source.expert_reader : &source.cycle_reader);
  }
  try {
    for (DirectReader** reader : wanted) {
      const uint64_t bytes = placement.direct_read_bytes(profile) / wanted.size();
      *reader = readers_.emplace_back(std::make_unique<DirectReader>(files_, bytes)).get();
    }
  } catch (const Error&) {  // The file system has no direct I/O.
    readers_.clear();
    return {files_};
  }
  return source;
}

StoredRange WeightStore::find(ParameterId id, Plane plane, int64_t expert) const {
  const Parameter& parameter = model_.parameters[id];
  if (is_spilled(id)) {
    return {static_cast<int>(files_.size()) - 1,
            spill_offsets_.at(id) + expert * stride_of(parameter) + parameter.matrix.offset(plane),
            parameter.matrix.bytes(plane)};
  }
  const ShardSlice part = parameter.local_slice();
  StoredRange range = parameter.source(expert).range_of(plane);
  range.offset +=
      part.full.extent(plane, part.rows).begin + part.columns.begin * part.full.element_bytes();
  range.bytes = parameter.matrix.bytes(plane);
  return range;
}

void WeightStore::spill(ParameterId id, uint64_t offset, std::span<const std::byte> bytes) {
  write_at(files_.back(), spill_offsets_.at(id) + offset, bytes);
}

void WeightStore::fetch(int storage_device, const StoredRange& from, int device, const Region& to) {
  if (storage_device == UnitPlacement::kOnDisk) {
    disk_bytes_ += to.bytes;
    Device& target = devices_[device];
    const auto upload = [&](uint64_t offset, std::span<const std::byte> bytes) {
      upload_sync(target, bytes, to.part(offset, bytes.size()));
    };
    for (const std::unique_ptr<DirectReader>& reader : readers_) {
      if (reader->take(from, std::cref(upload))) return;  // A reference needs no allocation.
    }
    return target.read(files_[from.shard], from.offset, to);
  }
  devices_.copier().stream_weights(
      {storage_device, device}, devices_.arena(storage_device).all.part(from.offset, to.bytes), to);
}

void WeightStore::fill_slot(int device, const SlotFill& fill, std::span<const TokenRecord> tokens,
                            ReadAhead& read_ahead) {
  Device& target = devices_[device];
  target.await(Queue::copy, slots_freed_[device][fill.slot]);
  for (size_t i = 0; i < fill.reads.size(); ++i) {
    const auto& [from, to, ids_per_run, skipped_ids] = fill.reads[i];
    if (fill.is_read_ahead()) read_ahead.begin_read(fill.first_read + i);
    if (ids_per_run == 0) {
      fetch(fill.storage_device, from, device, to);
      continue;
    }
    uint64_t filled = 0;
    for (const TokenRecord& token : tokens) {
      if (const int64_t row = local_index(fill.local_rows, token.*fill.gather_by); row >= 0) {
        const uint64_t offset = from.offset + (skipped_ids + row) / ids_per_run * from.bytes;
        fetch(fill.storage_device, {from.shard, offset}, device, to.part(filled, from.bytes));
      }
      filled += from.bytes;
    }
  }
  target.await(Queue::compute, target.record(Queue::copy));
}

void WeightStore::release_slot(int device, int slot) {
  slots_freed_[device][slot] = devices_[device].record(Queue::compute);
}

}  // namespace shardfit
