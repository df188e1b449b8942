#include "train/executor.h"

#include <algorithm>
#include <utility>

#include "device/host_call.h"
#include "plan/memory/training.h"
#include "runtime/open_devices.h"
#include "runtime/weight_loader.h"

namespace shardfit::train {
namespace {

// These limits keep a GPU's queue full, yet use too little host memory for the plan to count.
constexpr size_t kMaxPendingOps = 128;
constexpr size_t kMaxRunningPrograms = 4;

}  // namespace

TrainExecutor::TrainExecutor(const Graph& model, Placement placement, const RuntimeEnv& env,
                             std::vector<File> shards, const Reporter& reporter)
    : model_(model),
      placement_(std::move(placement)),
      memory_profile_(model, placement_.config),
      files_(model, placement_.units, std::move(shards)),
      devices_(open_devices(model, placement_, env)),
      copier_(devices_, placement_.devices, CheckedCopier::pairs_of(placement_), env.checks),
      arenas_(devices_.size()) {
  for (int i = 0; i < std::ssize(devices_); ++i) {
    if (devices_[i]) arenas_[i] = Arena(*devices_[i], i, model, placement_, memory_profile_);
    if (std::ranges::count(placement_.units, i, &UnitPlacement::device) == 0) continue;
    compute_devices_.push_back(i);
    rings_[i].freed.resize(arenas_[i].stream_slots.size());
  }
  try {
    copier_.test_links();
    WeightLoader(model, runtime_config().threads, files_, reporter).load(devices_, arenas_);
    for (const UnitPlacement& unit_placement : placement_.units) {
      if (unit_placement.storage_device == UnitPlacement::kSame ||
          pins_.contains(unit_placement.storage_device))
        continue;
      pins_[unit_placement.storage_device] = devices_[unit_placement.device]->pin(
          host_bytes(arenas_[unit_placement.storage_device].all));
    }
  } catch (...) {
    drain(devices_);
    throw;
  }
}

TrainExecutor::~TrainExecutor() {
  drain(devices_);
}

void TrainExecutor::enqueue(int device, const Op& operation, int64_t rows) {
  if (device != device_ || rows != launch_.tokens || pending_.size() == kMaxPendingOps) flush();
  device_ = device;
  launch_.tokens = rows;
  pending_.push_back(operation);
}

void TrainExecutor::fill(int device, const Region& region, float value) {
  enqueue(device, rowwise::Fill{{region.word_count()}, region, value});
}

void TrainExecutor::flush() {
  if (pending_.empty()) return;
  if (running_.size() == kMaxRunningPrograms) {
    running_.front().second.wait();
    running_.pop_front();
  }
  Device& device = *devices_[device_];
  auto& [program, done] = running_.emplace_back(
      device.prepare(std::exchange(pending_, {}), arenas_[device_].call), Event());
  device.run(*program, launch_);
  done = device.record(Queue::compute);
}

Device& TrainExecutor::flushed_device(int device) {
  flush();
  return *devices_[device];
}

void TrainExecutor::transfer(CheckedCopier::DevicePair device_pair, const Region& from,
                             const Region& to) {
  flush();
  copier_.transfer(device_pair, from, to);
}

void TrainExecutor::gather_embedding_rows(const UnitPlacement& unit_placement, ParameterId id,
                                          std::span<const TokenRecord> tokens, const Region& to) {
  const Matrix& embedding = model_.parameters[id].matrix;
  const Matrix rows = gathered_rows(embedding, runtime_config().chunk_tokens);
  for (const Plane plane : kPlanes) {
    const int64_t count = plane < Plane::permutation ? std::ssize(tokens) : 1;
    for (int64_t i = 0; i < count && rows.bytes(plane) > 0; ++i) {
      const Range row = embedding.extent(plane, {tokens[i].id, tokens[i].id + 1});
      const Region destination = to.part(rows.offset(plane) + i * row.size(), row.size());
      if (unit_placement.streamed) {
        const StoredRange from = files_.find(id, plane);
        devices_[unit_placement.device]->read(files()[from.shard], from.offset + row.begin,
                                              destination);
      } else {
        const Region& from = arenas_[unit_placement.storage_device].weights.at(id);
        copier_.stream_weights({unit_placement.storage_device, unit_placement.device},
                               from.part(embedding.offset(plane) + row.begin, row.size()),
                               destination);
      }
    }
  }
}

TrainExecutor::FrozenWeights TrainExecutor::fetch_frozen_weights(
    int unit, std::span<const TokenRecord> tokens) {
  const UnitPlacement& unit_placement = placement_.units[unit];
  const bool is_offloaded = unit_placement.stored_on() != unit_placement.device &&
                            memory_profile_.units[unit].weights > 0;
  Device& device = flushed_device(unit_placement.device);
  Ring& ring = rings_.at(unit_placement.device);
  if (is_offloaded) {
    ring.freed[ring.slot] = device.record(Queue::compute);
    ring.slot = (ring.slot + 1) % ring.freed.size();
    device.await(Queue::copy, ring.freed[ring.slot]);
  }
  BumpAllocator slot(arenas_[unit_placement.device].stream_slots[ring.slot]);
  const std::optional<ParameterId> embedding =
      is_offloaded ? frozen_embedding(model_, model_.units[unit]) : std::nullopt;
  std::map<ParameterId, Region> weights;
  for (const ParameterId id : parameters_of(model_.units[unit].nodes)) {
    const Parameter& parameter = model_.parameters[id];
    if (parameter.requires_grad) continue;
    if (id == embedding) {
      weights[id] =
          slot.allocate(gathered_rows(parameter.matrix, runtime_config().chunk_tokens).bytes());
      gather_embedding_rows(unit_placement, id, tokens, weights[id]);
      continue;
    }
    const Region& to = weights[id] = is_offloaded ? slot.allocate(stack_bytes(parameter))
                                                  : arenas_[unit_placement.device].weights.at(id);
    if (unit_placement.storage_device != UnitPlacement::kSame)
      copier_.stream_weights({unit_placement.storage_device, unit_placement.device},
                             arenas_[unit_placement.storage_device].weights.at(id), to);
    for (int64_t expert = 0; unit_placement.streamed && expert < parameter.count(); ++expert) {
      files_.read(device, id, expert, to);
    }
  }
  if (is_offloaded) device.await(Queue::compute, device.record(Queue::copy));
  return {std::move(weights), embedding.has_value()};
}

void TrainExecutor::synchronize() {
  flush();
  for (const auto& device : devices_) {
    if (device) device->record(Queue::compute).wait();
  }
  running_.clear();
}

void TrainExecutor::check_weights() const {
  check_unquantized_weights(model_, files_);
}

void TrainExecutor::verify() {
  synchronize();
  copier_.verify();
}

}  // namespace shardfit::train
