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
class TrainExecutor {
 public:
  /// `model` must outlive this.
  TrainExecutor(const Graph& model, Placement placement, const RuntimeEnv& env,
                std::vector<File> shards, const Reporter& reporter);
  TrainExecutor(const TrainExecutor&) = delete;
  TrainExecutor& operator=(const TrainExecutor&) = delete;
  ~TrainExecutor();

  const Graph& model() const { return model_; }
  const RuntimeConfig& runtime_config() const { return placement_.config; }
  const MemoryProfile& memory_profile() const { return memory_profile_; }
  std::span<const File> files() const { return files_.files(); }
  int device_of(int unit) const { return placement_.units[unit].device; }
  /// Returns the devices that run at least one unit.
  const std::vector<int>& compute_devices() const { return compute_devices_; }
  const Arena& arena(int device) const { return arenas_[device]; }

  /// Enqueues an operation that carries its own sizes.
  void enqueue(int device, const Op& operation) { enqueue(device, operation, launch_.tokens); }
  /// Enqueues an operation whose `Rows::tokens` operands have `rows` rows.
  void enqueue(int device, const Op& operation, int64_t rows);
  void fill(int device, const Region& region, float value);
  /// Submits the pending operations, and returns the device.
  Device& flushed_device(int device);
  template <typename T>
  void upload(int device, std::span<T> from, const Region& to) {
    upload_sync(flushed_device(device), from, to);
  }
  template <typename T>
  void download(int device, const Region& from, std::span<T> to) {
    download_sync(flushed_device(device), from, to);
  }
  void transfer(CheckedCopier::DevicePair device_pair, const Region& from, const Region& to);

  struct FrozenWeights {
    std::map<ParameterId, Region> weights;
    bool is_gathered = false;  ///< Whether only the batch's embedding rows were fetched.
  };
  /// Makes a unit's frozen weights available on its device, until the next call for that device.
  FrozenWeights fetch_frozen_weights(int unit, std::span<const TokenRecord> tokens);

  /// Waits for all devices.
  void synchronize();
  /// Synchronizes, and throws FaultError if the check of a device or a copy fails.
  void verify();
  /// Throws InputError if a frozen weight is not finite.
  void check_weights() const;

 private:
  struct Ring {
    size_t slot = 0;
    std::vector<Event> freed;
  };

  void flush();
  void gather_embedding_rows(const UnitPlacement& unit_placement, ParameterId id,
                             std::span<const TokenRecord> tokens, const Region& to);

  const Graph& model_;
  Placement placement_;
  MemoryProfile memory_profile_;
  WeightFiles files_;
  std::vector<std::unique_ptr<Device>> devices_;
  CheckedCopier copier_;
  std::vector<Arena> arenas_;
  std::vector<int> compute_devices_;
  std::map<int, std::unique_ptr<PinnedMemory>> pins_;
  std::map<int, Ring> rings_;

  int device_ = 0;
  Launch launch_;
  std::vector<Op> pending_;
  std::deque<std::pair<std::unique_ptr<Program>, Event>> running_;
};

}  // namespace shardfit::train
