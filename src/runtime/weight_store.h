// Supplies a graph's weights to the devices that run it: resident, from host memory or from disk.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "runtime/device_set.h"
#include "runtime/read_ahead.h"

namespace shardfit {

/// The reads that fill one slot of a device's ring buffer with streamed weights.
struct SlotFill {
  struct Read {
    StoredRange from;  ///< In a file, or in the arena of the storage device.
    Region to;
    /// If not 0, the read gathers embedding rows or their scales. The source is then an array of
    /// equal-sized entries ("runs"), and `from` is the first entry. Each entry serves this many
    /// consecutive token ids. One entry is read for each token in the batch.
    int64_t ids_per_run = 0;
    int64_t skipped_ids = 0;  ///< Ids at the start of the first run that another rank holds.
  };

  int storage_device = 0;  ///< As returned by `UnitPlacement::stored_on`.
  int slot = 0;
  std::vector<Read> reads;
  /// If the reads gather from an embedding, the field that indexes it: token id or position.
  int32_t TokenRecord::*gather_by = nullptr;
  Range local_rows;       ///< The embedding rows that this rank holds.
  size_t first_read = 0;  ///< Index of `reads[0]` in `ReadAhead`'s list of reads.

  bool is_read_ahead() const {
    return storage_device == UnitPlacement::kOnDisk && gather_by == nullptr;
  }
};

/// Holds the checkpoint's files and any adapter's file. Streamed weights that must be converted
/// first are "spilled" to a temporary file. That file has no name, so a crash leaves nothing
/// behind.
class WeightStore {
 public:
  /// `model` and `devices` must outlive this object.
  WeightStore(const Graph& model, const Placement& placement, DeviceSet& devices,
              std::vector<File> shards);
  ~WeightStore();

  /// Decides how offloaded weights are read. Call this once, after the resident weights are loaded.
  /// Direct I/O is used if the page cache cannot hold them, unless a probe finds it slower.
  ReadAhead::Source choose_reads(const Placement& placement, const MemoryProfile& profile);

  /// Indexed by `StoredRange::shard`.
  std::span<const File> files() const { return files_; }
  bool is_spilled(ParameterId id) const { return spill_offsets_.contains(id); }
  /// Returns where one plane of a weight is stored. The weight must be spilled, or need no
  /// conversion.
  StoredRange find(ParameterId id, Plane plane, int64_t expert = 0) const;
  /// Writes part of a spilled weight. `offset` is in bytes, within the weight's in-memory layout.
  void spill(ParameterId id, uint64_t offset, std::span<const std::byte> bytes);

  /// Returns the bytes that `fetch` has read from disk so far.
  uint64_t disk_bytes() const { return disk_bytes_; }
  /// Queues a copy from the disk or from the arena of `storage_device`.
  void fetch(int storage_device, const StoredRange& from, int device, const Region& to);
  /// Queues the reads once the slot is free. The device's later ops wait for them.
  void fill_slot(int device, const SlotFill& fill, std::span<const TokenRecord> tokens,
                 ReadAhead& read_ahead);
  /// Lets the slot be filled again after the ops that are queued so far.
  void release_slot(int device, int slot);

 private:
  bool should_read_directly(const Placement& placement, const MemoryProfile& profile) const;
  std::vector<StoredRange> ranges_to_probe(const Placement& placement) const;

  const Graph& model_;
  DeviceSet& devices_;
  std::vector<File> files_;
  std::map<ParameterId, uint64_t> spill_offsets_;
  std::vector<std::vector<Event>> slots_freed_;  // By device and slot.
  uint64_t disk_bytes_ = 0;
  std::vector<std::unique_ptr<DirectReader>> readers_;
};

}  // namespace shardfit
