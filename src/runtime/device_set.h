// The devices that run a placement, with their arenas, pinned memory and checked copies.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "device/blocking.h"
#include "runtime/arena.h"
#include "runtime/guard/checked_copier.h"

namespace shardfit {

/// Devices are numbered as in the placement.
class DeviceSet {
 public:
  /// Allocates each device's arena. A device that the placement does not use is null.
  /// `communicator` is null unless the model runs on several ranks.
  DeviceSet(const Graph& model, const Placement& placement, const MemoryProfile& profile,
            std::vector<std::unique_ptr<Device>> devices,
            std::unique_ptr<Communicator> communicator, const CheckConfig& checks);

  const std::vector<int>& used() const { return used_; }
  const Arena& arena(int device) const { return arenas_[device]; }
  const DeviceName& name(int device) const { return copier_.name(device); }
  bool has_sampler(int device) const { return devices_[device]->sampler() != nullptr; }
  Communicator& communicator() { return *communicator_; }
  // These two accessors first submit the ops that `enqueue` has collected, so that work stays in
  // order.
  Device& operator[](int device);
  CheckedCopier& copier();

  /// Pins the host memory that GPUs stream weights or KV caches from.
  void pin_offloaded_memory(const Placement& placement, const Reporter& reporter);

  /// Runs an op eagerly. Consecutive ops with the same device and `Launch` are submitted together.
  void enqueue(int device, const Op& operation, const Launch& launch);
  /// Runs an op that needs no `Launch`, because it carries its own sizes.
  void enqueue(int device, const Op& operation) { enqueue(device, operation, pending_launch_); }
  void fill(int device, const Region& region, float value);
  /// Prepares a temporary program. The caller must run it before enqueuing any other op.
  Program& prepare_once(int device, std::vector<Op> ops);

  // `upload` and `download` wait for the copy to finish.
  template <typename T>
  void upload(int device, std::span<T> from, const Region& to) {
    upload_sync((*this)[device], from, to);
  }
  template <typename T>
  void download(int device, const Region& from, std::span<T> to) {
    download_sync((*this)[device], from, to);
  }

  void synchronize();
  /// Waits for all queued work and ignores errors. Call this before freeing any memory that the
  /// work uses.
  void drain() noexcept { shardfit::drain(devices_); }

 private:
  void flush();

  std::vector<std::unique_ptr<Device>> devices_;
  std::unique_ptr<Communicator> communicator_;  // Uses a device, so it is destroyed before them.
  std::vector<int> used_;
  CheckedCopier copier_;
  std::vector<Arena> arenas_;
  std::vector<std::unique_ptr<PinnedMemory>> pins_;

  int pending_device_ = 0;
  Launch pending_launch_;
  std::vector<Op> pending_;
  int newest_device_ = 0;
  // The eager programs that may still be running. The newest has no event yet.
  std::deque<std::pair<std::unique_ptr<Program>, Event>> running_;
};

}  // namespace shardfit
