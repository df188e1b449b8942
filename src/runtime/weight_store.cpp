#include "runtime/weight_store.h"

#include "device/local_index.h"

namespace shardfit {

WeightStore::WeightStore(const Graph& model, const Placement& placement, DeviceSet& devices,
                         std::vector<File> shards, Reporter reporter)
    : model_(model),
      devices_(devices),
      threads_(placement.config.threads),
      reporter_(std::move(reporter)),
      files_(model, placement.units, std::move(shards)),
      slots_freed_(placement.devices.size()) {
  for (const int device : devices.used())
    slots_freed_[device].resize(devices.arena(device).stream_slots.size());
}

void WeightStore::load() {
  WeightLoader(model_, threads_, files_, reporter_).load(devices_);
}

void WeightStore::prepare_expert(const Node& moe_node, int64_t expert) {
  if (!expert_loader_) expert_loader_.emplace(model_, threads_, files_, reporter_);
  expert_loader_->prepare_expert(moe_node.parameters, expert);
}

void WeightStore::fetch(int storage_device, const StoredRange& from, int device, const Region& to) {
  if (storage_device == UnitPlacement::kOnDisk) {
    disk_bytes_ += to.bytes;
    return devices_[device].read(files_.files()[from.shard], from.offset, to);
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
