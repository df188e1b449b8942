#include "runtime/weight_store.h"

#include "device/local_index.h"
#include "plan/memory/staging.h"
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
    return devices_[device].read(files_[from.shard], from.offset, to);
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
