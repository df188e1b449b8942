#pragma once

#include <map>
#include <span>
#include <vector>

#include "base/file.h"
#include "device/device.h"
#include "model/description.h"
#include "plan/home.h"

namespace shardfit {

/// The files that devices read weights from: the checkpoint's shards, an adapter's file and, if
/// streamed weights must be converted first, a spill file. That has no name, so nothing is left of
/// it after a crash.
class WeightFiles {
 public:
  /// `model` must outlive this.
  WeightFiles(const Description& model, const Assignment& homes, std::vector<File> shards);

  /// As `StoredRange::shard` numbers them.
  std::span<const File> files() const { return files_; }
  bool is_spilled(ParameterId id) const { return spill_offsets_.contains(id); }
  /// Of a weight that is direct or spilled.
  StoredRange find(ParameterId id, Plane plane, int64_t expert = 0) const;
  /// Queues the reads of one such weight, or one expert's, to its place in `stack`.
  void read(Device& device, ParameterId id, int64_t expert, const Region& stack) const;

  /// Writes some of a spilled weight, from `offset` of its form in memory.
  void spill(ParameterId id, uint64_t offset, std::span<const std::byte> bytes);

 private:
  const Description& model_;
  std::vector<File> files_;
  std::map<ParameterId, uint64_t> spill_offsets_;
};

}  // namespace shardfit
