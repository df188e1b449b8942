// Sizes the host buffers that weights pass through when loading converts or quantizes them.
#pragma once

#include <cstdint>
#include <set>

#include "model/graph/graph.h"
#include "plan/unit_placement.h"

namespace shardfit {

/// Whether loading must pass the weight through host memory to convert, quantize or check it.
bool is_staged(const Parameter& parameter);

/// The rows and columns that must be read for a parameter. They cover this rank's shard, rounded
/// outward so that no packed word or quantization block is cut.
struct ReadExtent {
  explicit ReadExtent(const Parameter& parameter);

  Range rows;
  Range columns;
  bool is_wider = false;
};

/// Returns how many rows of the `ReadExtent` one thread processes at a time.
int64_t staged_rows(const Parameter& parameter);

/// The host buffers for the weights for which `is_staged` is true. Each worker thread has its own.
struct Staging {
  Staging(const Graph& model, int threads);

  int workers = 0;
  uint64_t source_bytes = 0;   ///< Per worker: rows before quantization.
  uint64_t packed_bytes = 0;   ///< Per worker: rows in the device's layout.
  uint64_t trimmed_bytes = 0;  ///< Per worker: packed rows, trimmed to this rank's shard.
  /// The total for all workers. It includes the scratch memory for reading and quantizing.
  uint64_t total_bytes = 0;
};

/// Returns the disk-offloaded weights that cannot be streamed straight from the checkpoint. They
/// are converted into a temporary file.
std::set<ParameterId> spilled_weights(const Graph& model, const Assignment& assignment);

}  // namespace shardfit
