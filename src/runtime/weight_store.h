// Supplies a graph's weights to the devices that run it: resident, from host memory or from disk.
#pragma once

#include <optional>
#include <vector>

#include "runtime/read_ahead.h"
#include "runtime/weight_loader.h"

namespace shardfit {

/// The reads that fill one slot of a device's ring buffer with streamed weights.
struct SlotFill {
  struct Read {
    StoredRange from;  ///< In a file, or in the arena of the storage device.
    Region to;
    /// If not 0, the read gathers from an embedding. `from` is then the first of many equal runs of
    /// bytes, each of which serves this many token ids. The run of each token in the batch is read.
    int64_t ids_per_run = 0;
    int64_t skipped_ids = 0;  ///< Ids at the start of the first run that another rank holds.
  };

  int storage_device = 0;  ///< As returned by `UnitPlacement::stored_on`.
  int slot = 0;
  std::vector<Read> reads;
  /// If the reads gather from an embedding, the field that indexes it: token id or position.
  int32_t TokenRecord::*gather_by = nullptr;
  Range local_rows;       ///< The embedding rows that this rank holds.
  size_t first_read = 0;  ///< Index of the first read in the read-ahead cycle.

  bool is_read_ahead() const {
    return storage_device == UnitPlacement::kOnDisk && gather_by == nullptr;
  }
};

class WeightStore {
 public:
  /// `model` and `devices` must outlive this object.
  WeightStore(const Graph& model, const Placement& placement, DeviceSet& devices,
              std::vector<File> shards, Reporter reporter);

  const WeightFiles& files() const { return files_; }
  /// Returns the bytes that `fetch` has read from disk so far.
  uint64_t disk_bytes() const { return disk_bytes_; }

  /// Loads the resident weights, and converts the streamed ones that cannot be read as stored.
  void load();
  /// Validates or converts one expert that stays on disk. `load` leaves those for their first use.
  void prepare_expert(const Node& moe_node, int64_t expert);

  /// Queues a copy from the disk or from the arena of `storage_device`.
  void fetch(int storage_device, const StoredRange& from, int device, const Region& to);
  /// Queues the reads once the slot is free. The device's later ops wait for them.
  void fill_slot(int device, const SlotFill& fill, std::span<const TokenRecord> tokens,
                 ReadAhead& read_ahead);
  /// Lets the slot be filled again after the ops that are queued so far.
  void release_slot(int device, int slot);

 private:
  const Graph& model_;
  DeviceSet& devices_;
  int threads_;
  Reporter reporter_;
  WeightFiles files_;
  std::optional<WeightLoader> expert_loader_;
  std::vector<std::vector<Event>> slots_freed_;  // By device and slot.
  uint64_t disk_bytes_ = 0;
};

}  // namespace shardfit
