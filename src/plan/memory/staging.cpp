#include "plan/memory/staging.h"

#include <algorithm>

#include "base/limits.h"
#include "checkpoint/formats/weight_reader.h"
#include "model/graph/dataflow.h"
#include "plan/memory/memory_profile.h"
#include "quant/quantize.h"

namespace shardfit {
namespace {

// A piece stays in a core's cache between passes.
constexpr uint64_t kPieceBytes = 1 * kMiB;
// For a transposed weight, each stored row adds only a short run to a piece, and costs one read.
constexpr uint64_t kTransposedPieceBytes = 4 * kMiB;
constexpr uint64_t kMaxStagingBytes = 48 * kMiB;
constexpr uint64_t kThreadBytes = 128 * kKiB;  // A worker's stack and heap.

}  // namespace

bool is_staged(const Parameter& parameter) {
  const bool is_scale = parameter.dimensions.empty();
  if (parameter.requires_grad || parameter.override_bytes) return false;
  return is_scale || is_quantized(parameter.matrix.encoding) || !parameter.is_directly_readable();
}

ReadExtent::ReadExtent(const Parameter& parameter) {
  const ShardSlice part = parameter.local_slice();
  const Matrix& whole = part.full;
  if (parameter.scheme) {
    rows = part.rows.aligned_outward(whole.scaling.block_rows).intersect({0, whole.rows});
    // A global scale depends on all the weights, so reading fewer columns saves nothing.
    columns =
        part.columns
            .aligned_outward(whole.scaling.has_global_scale ? whole.columns : whole.scaling.group)
            .intersect({0, whole.columns});
  } else {
    rows = part.rows;
    columns = WeightReader::readable_columns(whole, part.columns);
  }
  is_wider = rows != part.rows || columns != part.columns;
}

int64_t staged_rows(const Parameter& parameter) {
  const StoredWeight& source = parameter.source();
  const ReadExtent extent(parameter);
  const uint64_t bytes = source.is_transposed() ? kTransposedPieceBytes : kPieceBytes;
  const int64_t row_multiple = parameter.scheme ? parameter.matrix.scaling.block_rows : 1;
  const auto rows =
      static_cast<int64_t>(bytes / source.matrix.slice_columns(extent.columns).row_bytes());
  return std::min(std::max(row_multiple, rows / row_multiple * row_multiple), extent.rows.size());
}

Staging::Staging(const Graph& model, int threads) {
  uint64_t working_bytes = 0;
  for (const Parameter& parameter : model.parameters) {
    if (!is_staged(parameter)) continue;
    const StoredWeight& source = parameter.source();
    const ReadExtent extent(parameter);
    const Matrix covered = parameter.local_slice().full.slice_columns(extent.columns);
    const int64_t rows = staged_rows(parameter);
    packed_bytes = std::max(packed_bytes, max_slice_bytes(covered, rows));
    if (extent.is_wider)
      trimmed_bytes = std::max(trimmed_bytes, max_slice_bytes(parameter.matrix, rows));
    working_bytes = std::max(working_bytes, WeightReader::working_bytes(source));
    if (!parameter.scheme) continue;
    source_bytes =
        std::max(source_bytes, max_slice_bytes(source.matrix.slice_columns(extent.columns), rows));
    working_bytes = std::max(working_bytes, quantize_thread_bytes(parameter.local_slice().full));
  }
  if (packed_bytes == 0) return;
  const uint64_t each = source_bytes + packed_bytes + trimmed_bytes + working_bytes + kThreadBytes;
  workers = static_cast<int>(std::clamp<uint64_t>(kMaxStagingBytes / each, 1, threads));
  total_bytes = workers * each;
}

std::set<ParameterId> spilled_weights(const Graph& model, const Assignment& assignment) {
  std::set<ParameterId> ids;
  for (size_t unit = 0; unit < assignment.size(); ++unit) {
    if (!assignment[unit].streamed) continue;
    for (const Node& node : stored_nodes(model.units[unit])) {
      for (const ParameterId id : node.parameters) {
        if (!model.parameters[id].requires_grad && !model.parameters[id].is_directly_readable())
          ids.insert(id);
      }
    }
  }
  return ids;
}

}  // namespace shardfit
