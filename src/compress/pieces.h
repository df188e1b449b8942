#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>

#include "base/numeric.h"
#include "shardfit/reporter.h"

namespace shardfit {

/// How a tensor is cut into pieces that one thread handles alone.
struct Cut {
  int64_t rows = 0;
  uint64_t row_bytes = 0;
  int64_t multiple = 1;  ///< Of the rows at which a piece may start.

  /// About a megabyte's worth, which stays in the core's cache from its read to its write.
  int64_t piece_rows() const;
};

/// Gets the number of a cut, some of its rows, and the thread's own `scratch_bytes`.
using PieceJob = std::function<void(size_t cut, Range rows, std::byte* scratch)>;

/// Runs `job` on all pieces, in no fixed order, and stops at its first error.
void for_each_piece(std::span<const Cut> cuts, int threads, uint64_t scratch_bytes,
                    std::string_view task, const Reporter& reporter, const PieceJob& job);

}  // namespace shardfit
