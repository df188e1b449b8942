// Splits tensors into row blocks, and processes the blocks on several threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>

#include "base/numeric.h"
#include "shardfit/reporter.h"

namespace shardfit {

/// How one tensor is split into row blocks. Each block is handled by a single thread.
struct RowPartition {
  int64_t rows = 0;
  uint64_t row_bytes = 0;
  int64_t alignment = 1;  ///< Each block starts at a multiple of this many rows.

  /// Returns about 1 MiB of rows, so that a block stays in the CPU cache from read to write.
  int64_t rows_per_block() const;
};

/// Processes one block. `scratch` is the thread's own buffer.
using RowBlockJob = std::function<void(size_t partition, Range rows, std::byte* scratch)>;

/// Runs `job` on all row blocks, in no fixed order, and stops at the first error.
void for_each_row_block(std::span<const RowPartition> partitions, int threads,
                        uint64_t scratch_bytes, std::string_view task, const Reporter& reporter,
                        const RowBlockJob& job);

}  // namespace shardfit
