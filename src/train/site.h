// Owns the devices, arenas and frozen weights of a training run, and runs operations on them.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "device/blocking.h"
#include "runtime/arena.h"
#include "runtime/guard/checked_copier.h"
#include "runtime/weight_files.h"

namespace shardfit::train {

/// Runs operations eagerly. Their sizes change with every batch, so they cannot be replayed.
class Site {
 public:
  /// `model` must outlive this.
  Site(const Graph& model, Placement placement, const RuntimeEnv& rig, std::vector<File> shards,
       const Reporter& reporter);
  Site(const Site&) = delete;
  Site& operator=(const Site&) = delete;
  ~Site();

  const Graph& model() const { return model_; }
  const RuntimeConfig& sizing() const { return placement_.config; }
  const MemoryProfile& footprint() const { return footprint_; }
  std::span<const File> files() const { return files_.files(); }
  int device_of(int unit) const { return placement_.units[unit].device; }
  /// Returns the devices that run at least one unit.
  const std::vector<int>& runners() const { return runners_; }
  const Arena& arena(int device) const { return arenas_[device]; }

  /// Enqueues an operation that carries its own sizes.
  void issue(int device, const Op& operation) { issue(device, operation, launch_.tokens); }
  /// Enqueues an operation whose `Rows::tokens` operands have `rows` rows.
  void issue(int device, const Op& operation, int64_t rows);
  void fill(int device, const Region& region, float value);
  /// Submits the pending operations, and returns the device.
  Device& queued(int device);
  template <typename T>
  void upload(int device, std::span<T> from, const Region& to) {
    upload_sync(queued(device), from, to);
  }
  template <typename T>
  void download(int device, const Region& from, std::span<T> to) {
    download_sync(queued(device), from, to);
  }
  void transfer(CheckedCopier::DevicePair way, const Region& from, const Region& to);

  struct Frozen {
    std::map<ParameterId, Region> weights;
    bool is_gathered = false;  ///< Whether only the batch's embedding rows were fetched.
  };
  /// Makes a unit's frozen weights available on its device, until the next call for that device.
  Frozen bring_weights(int unit, std::span<const TokenRecord> tokens);

  /// Waits for all devices.
  void settle();
  /// Synchronizes, and throws FaultError if the check of a device or a copy fails.
  void vouch();
  /// Throws InputError if a frozen weight is not finite.
  void check_weights() const;

 private:
  struct Ring {
    size_t slot = 0;
    std::vector<Event> freed;
  };

  void flush();
  void gather(const UnitPlacement& home, ParameterId id, std::span<const TokenRecord> tokens,
              const Region& to);

  const Graph& model_;
  Placement placement_;
  MemoryProfile footprint_;
  WeightFiles files_;
  std::vector<std::unique_ptr<Device>> devices_;
  CheckedCopier courier_;
  std::vector<Arena> arenas_;
  std::vector<int> runners_;
  std::map<int, std::unique_ptr<PinnedMemory>> pins_;
  std::map<int, Ring> rings_;

  int device_ = 0;
  Launch launch_;
  std::vector<Op> pending_;
  std::deque<std::pair<std::unique_ptr<Program>, Event>> running_;
};

}  // namespace shardfit::train
