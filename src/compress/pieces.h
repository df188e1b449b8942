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
struct Cut {
  int64_t rows = 0;
  uint64_t row_bytes = 0;
  int64_t multiple = 1;  ///< Each block starts at a multiple of this many rows.

  /// Returns about 1 MiB of rows, so that a block stays in the CPU cache from read to write.
  int64_t piece_rows() const;
};

/// Receives the index of a partition, the rows of one block, and the thread's own scratch buffer.
using PieceJob = std::function<void(size_t cut, Range rows, std::byte* scratch)>;

/// Runs `job` on all row blocks, in no fixed order, and stops at the first error.
void for_each_piece(std::span<const Cut> cuts, int threads, uint64_t scratch_bytes,
                    std::string_view task, const Reporter& reporter, const PieceJob& job);

}  // namespace shardfit
