#include "runtime/weight_files.h"

#include "plan/memory/memory_profile.h"
#include "plan/memory/staging.h"
#include "runtime/spill_file.h"

namespace shardfit {

WeightFiles::WeightFiles(const Graph& model, const Assignment& assignment, std::vector<File> shards)
    : model_(model), files_(std::move(shards)) {
  if (model.adapter) files_.push_back(model.adapter->duplicate());
  uint64_t bytes = 0;
  for (const ParameterId id : spilled_weights(model, assignment)) {
    spill_offsets_[id] = bytes;
    bytes += model.parameters[id].count() * stride_of(model.parameters[id]);
  }
  if (bytes > 0) files_.push_back(open_spill_file(bytes));
}

StoredRange WeightFiles::find(ParameterId id, Plane plane, int64_t expert) const {
  const Parameter& parameter = model_.parameters[id];
  if (is_spilled(id)) {
    return {static_cast<int>(files_.size()) - 1,
            spill_offsets_.at(id) + expert * stride_of(parameter) + parameter.matrix.offset(plane),
            parameter.matrix.bytes(plane)};
  }
  const ShardSlice part = parameter.local_slice();
  StoredRange range = parameter.source(expert).range_of(plane);
  range.offset +=
      part.full.extent(plane, part.rows).begin + part.columns.begin * part.full.element_bytes();
  range.bytes = parameter.matrix.bytes(plane);
  return range;
}

void WeightFiles::read(Device& device, ParameterId id, int64_t expert, const Region& stack) const {
  const Matrix& matrix = model_.parameters[id].matrix;
  const uint64_t start = expert * stride_of(model_.parameters[id]);
  for (const Plane plane : kPlanes) {
    if (matrix.bytes(plane) == 0) continue;
    const StoredRange from = find(id, plane, expert);
    device.read(files_[from.shard], from.offset,
                stack.part(start + matrix.offset(plane), from.bytes));
  }
}

void WeightFiles::spill(ParameterId id, uint64_t offset, std::span<const std::byte> bytes) {
  write_at(files_.back(), spill_offsets_.at(id) + offset, bytes);
}

}  // namespace shardfit
