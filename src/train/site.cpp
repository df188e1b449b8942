#include "train/site.h"

#include <algorithm>
#include <utility>

#include "device/host_call.h"
#include "plan/memory/training.h"
#include "runtime/open_devices.h"
#include "runtime/weight_loader.h"

namespace shardfit::train {
namespace {

// These limits keep a GPU's queue full, yet use too little host memory for the plan to count.
constexpr size_t kMostPending = 128;
constexpr size_t kMostRunning = 4;

}  // namespace

Site::Site(const Graph& model, Placement placement, const RuntimeEnv& rig, std::vector<File> shards,
           const Reporter& reporter)
    : model_(model),
      placement_(std::move(placement)),
      footprint_(model, placement_.config),
      files_(model, placement_.units, std::move(shards)),
      devices_(open_devices(model, placement_, rig)),
      courier_(devices_, placement_.devices, CheckedCopier::pairs_of(placement_), rig.checks),
      arenas_(devices_.size()) {
  for (int i = 0; i < std::ssize(devices_); ++i) {
    if (devices_[i]) arenas_[i] = Arena(*devices_[i], i, model, placement_, footprint_);
    if (std::ranges::count(placement_.units, i, &UnitPlacement::device) == 0) continue;
    runners_.push_back(i);
    rings_[i].freed.resize(arenas_[i].stream_slots.size());
  }
  try {
    courier_.test_links();
    WeightLoader(model, sizing().threads, files_, reporter).load(devices_, arenas_);
    for (const UnitPlacement& home : placement_.units) {
      if (home.storage_device == UnitPlacement::kSame || pins_.contains(home.storage_device))
        continue;
      pins_[home.storage_device] =
          devices_[home.device]->pin(host_bytes(arenas_[home.storage_device].all));
    }
  } catch (...) {
    drain(devices_);
    throw;
  }
}

Site::~Site() {
  drain(devices_);
}

void Site::issue(int device, const Op& operation, int64_t rows) {
  if (device != device_ || rows != launch_.tokens || pending_.size() == kMostPending) flush();
  device_ = device;
  launch_.tokens = rows;
  pending_.push_back(operation);
}

void Site::fill(int device, const Region& region, float value) {
  issue(device, rowwise::Fill{{region.word_count()}, region, value});
}

void Site::flush() {
  if (pending_.empty()) return;
  if (running_.size() == kMostRunning) {
    running_.front().second.wait();
    running_.pop_front();
  }
  Device& device = *devices_[device_];
  auto& [program, done] = running_.emplace_back(
      device.prepare(std::exchange(pending_, {}), arenas_[device_].call), Event());
  device.run(*program, launch_);
  done = device.record(Queue::compute);
}

Device& Site::queued(int device) {
  flush();
  return *devices_[device];
}

void Site::transfer(CheckedCopier::DevicePair way, const Region& from, const Region& to) {
  flush();
  courier_.transfer(way, from, to);
}

void Site::gather(const UnitPlacement& home, ParameterId id, std::span<const TokenRecord> tokens,
                  const Region& to) {
  const Matrix& table = model_.parameters[id].matrix;
  const Matrix rows = gathered_rows(table, sizing().chunk_tokens);
  for (const Plane plane : kPlanes) {
    const int64_t count = plane < Plane::permutation ? std::ssize(tokens) : 1;
    for (int64_t i = 0; i < count && rows.bytes(plane) > 0; ++i) {
      const Range row = table.extent(plane, {tokens[i].id, tokens[i].id + 1});
      const Region place = to.part(rows.offset(plane) + i * row.size(), row.size());
      if (home.streamed) {
        const StoredRange from = files_.find(id, plane);
        devices_[home.device]->read(files()[from.shard], from.offset + row.begin, place);
      } else {
        const Region& from = arenas_[home.storage_device].weights.at(id);
        courier_.stream_weights({home.storage_device, home.device},
                                from.part(table.offset(plane) + row.begin, row.size()), place);
      }
    }
  }
}

Site::Frozen Site::bring_weights(int unit, std::span<const TokenRecord> tokens) {
  const UnitPlacement& home = placement_.units[unit];
  const bool travels = home.stored_on() != home.device && footprint_.units[unit].weights > 0;
  Device& device = queued(home.device);
  Ring& ring = rings_.at(home.device);
  if (travels) {
    ring.freed[ring.slot] = device.record(Queue::compute);
    ring.slot = (ring.slot + 1) % ring.freed.size();
    device.await(Queue::copy, ring.freed[ring.slot]);
  }
  BumpAllocator slot(arenas_[home.device].stream_slots[ring.slot]);
  const std::optional<ParameterId> table =
      travels ? frozen_embedding(model_, model_.units[unit]) : std::nullopt;
  std::map<ParameterId, Region> weights;
  for (const ParameterId id : parameters_of(model_.units[unit].nodes)) {
    const Parameter& parameter = model_.parameters[id];
    if (parameter.requires_grad) continue;
    if (id == table) {
      weights[id] = slot.allocate(gathered_rows(parameter.matrix, sizing().chunk_tokens).bytes());
      gather(home, id, tokens, weights[id]);
      continue;
    }
    const Region& to = weights[id] =
        travels ? slot.allocate(stack_bytes(parameter)) : arenas_[home.device].weights.at(id);
    if (home.storage_device != UnitPlacement::kSame)
      courier_.stream_weights({home.storage_device, home.device},
                              arenas_[home.storage_device].weights.at(id), to);
    for (int64_t expert = 0; home.streamed && expert < parameter.count(); ++expert) {
      files_.read(device, id, expert, to);
    }
  }
  if (travels) device.await(Queue::compute, device.record(Queue::copy));
  return {std::move(weights), table.has_value()};
}

void Site::settle() {
  flush();
  for (const auto& device : devices_) {
    if (device) device->record(Queue::compute).wait();
  }
  running_.clear();
}

void Site::check_weights() const {
  check_unquantized_weights(model_, files_);
}

void Site::vouch() {
  settle();
  courier_.verify();
}

}  // namespace shardfit::train
