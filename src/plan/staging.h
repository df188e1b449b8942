#pragma once

#include <cstdint>
#include <set>

#include "model/description.h"
#include "plan/home.h"

namespace shardfit {

/// Whether the host must see a weight while it is loaded: to convert, quantize or check it.
bool is_staged(const Parameter& parameter);

/// What must be read for a parameter: its part, widened to whole words, and to the blocks that
/// share a scale.
struct Cover {
  explicit Cover(const Parameter& parameter);

  Range rows;
  Range columns;
  bool is_wider = false;
};

/// How many rows of that one thread takes at once.
int64_t staged_rows(const Parameter& parameter);

/// The host memory that such weights pass through. Each worker has a piece of its own.
struct Staging {
  Staging(const Description& model, int threads);

  int workers = 0;
  uint64_t source_bytes = 0;   ///< For each worker: rows that are about to be quantized,
  uint64_t packed_bytes = 0;   ///< rows as a device holds them,
  uint64_t trimmed_bytes = 0;  ///< and what is left of those, where their cover is wider.
  uint64_t total_bytes = 0;    ///< Of all workers, with what readers and encoders take.
};

/// The weights that are streamed, but cannot come straight from the checkpoint.
std::set<ParameterId> spilled_weights(const Description& model, const Assignment& homes);

}  // namespace shardfit
