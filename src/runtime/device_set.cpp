#include "runtime/device_set.h"

#include <utility>

#include "base/error.h"
#include "device/host_call.h"

namespace shardfit {
namespace {

// These keep a GPU's queue full, and take too little host memory for a plan to count.
constexpr size_t kMaxPendingOps = 128;
constexpr size_t kMaxRunningPrograms = 4;

}  // namespace

DeviceSet::DeviceSet(const Graph& model, const Placement& placement, const MemoryProfile& profile,
                     std::vector<std::unique_ptr<Device>> devices,
                     std::unique_ptr<Communicator> communicator, const CheckConfig& checks)
    : devices_(std::move(devices)),
      communicator_(std::move(communicator)),
      copier_(devices_, placement.devices, CheckedCopier::pairs_of(placement), checks),
      arenas_(devices_.size()) {
  for (int i = 0; i < std::ssize(devices_); ++i) {
    if (!devices_[i]) continue;
    used_.push_back(i);
    arenas_[i] = Arena(*devices_[i], i, model, placement, profile);
  }
}

Device& DeviceSet::operator[](int device) {
  flush();
  return *devices_[device];
}

CheckedCopier& DeviceSet::copier() {
  flush();
  return copier_;
}

void DeviceSet::pin_offloaded_memory(const Placement& placement, const Reporter& reporter) {
  // Memory that is pinned for one GPU is pinned for all, and GPUs have the lowest indices.
  std::map<int, int> readers;
  for (const UnitPlacement& unit : placement.units) {
    const int owner =
        unit.storage_device != UnitPlacement::kSame ? unit.storage_device : unit.device;
    const int reader = unit.device_for(Phase::prefill);
    if (reader == owner) continue;
    int& first = readers.try_emplace(owner, reader).first->second;
    first = std::min(first, reader);
  }
  for (const auto& [owner, reader] : readers) {
    if (pins_.emplace_back(devices_[reader]->pin(host_bytes(arenas_[owner].all)))) continue;
    reporter.warn(fmt::format("the driver would not pin the memory of {}, so {} reads it slowly",
                              name(owner).text(), name(reader).text()));
  }
}

void DeviceSet::enqueue(int device, const Op& operation, const Launch& launch) {
  const auto sizes = [](const Launch& of) { return std::tie(of.tokens, of.outputs, of.logits); };
  if (device != pending_device_ || sizes(launch) != sizes(pending_launch_) ||
      pending_.size() == kMaxPendingOps) {
    flush();
  }
  pending_device_ = device;
  pending_launch_ = launch;
  pending_.push_back(operation);
}

void DeviceSet::fill(int device, const Region& region, float value) {
  enqueue(device, rowwise::Fill{{region.word_count()}, region, value});
}

Program& DeviceSet::prepare_once(int device, std::vector<Op> ops) {
  flush();
  if (!running_.empty()) running_.back().second = devices_[newest_device_]->record(Queue::compute);
  if (running_.size() == kMaxRunningPrograms) {
    running_.front().second.wait();
    running_.pop_front();
  }
  newest_device_ = device;
  return *running_
              .emplace_back(devices_[device]->prepare(std::move(ops), arenas_[device].call),
                            Event())
              .first;
}

void DeviceSet::flush() {
  if (pending_.empty()) return;
  Program& program = prepare_once(pending_device_, std::exchange(pending_, {}));
  devices_[pending_device_]->run(program, pending_launch_);
}

// The compute queue waits for every copy on its device, so waiting for that queue is enough.
void DeviceSet::synchronize() {
  for (const int device : used_) (*this)[device].record(Queue::compute).wait();
  running_.clear();
}

}  // namespace shardfit
