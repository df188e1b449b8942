// Locates each weight in the files that devices read from.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "base/file.h"
#include "device/device.h"
#include "model/graph/graph.h"
#include "plan/unit_placement.h"

namespace shardfit {

/// Holds the checkpoint's shards, an adapter's file, and a spill file if streamed weights must be
/// converted first. The spill file has no name, so a crash leaves nothing behind.
class WeightFiles {
 public:
  /// `model` must outlive this object.
  WeightFiles(const Graph& model, const Assignment& assignment, std::vector<File> shards);

  /// Indexed by `StoredRange::shard`.
  std::span<const File> files() const { return files_; }
  bool is_spilled(ParameterId id) const { return spill_offsets_.contains(id); }
  /// Returns where one plane of a weight is stored. The weight must be directly readable or
  /// spilled.
  StoredRange find(ParameterId id, Plane plane, int64_t expert = 0) const;
  /// Queues the reads of such a weight, or of one expert's part, into its place in `stack`.
  void read(Device& device, ParameterId id, int64_t expert, const Region& stack) const;

  /// Writes part of a spilled weight. `offset` is in bytes, within the weight's in-memory layout.
  void spill(ParameterId id, uint64_t offset, std::span<const std::byte> bytes);

 private:
  const Graph& model_;
  std::vector<File> files_;
  std::map<ParameterId, uint64_t> spill_offsets_;
};

}  // namespace shardfit
