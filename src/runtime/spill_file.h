#pragma once

#include "base/file.h"

namespace shardfit {

/// A file without a name, on a disk that has room for `bytes`. `SHARDFIT_SPILL_DIR` says where.
File open_spill_file(uint64_t bytes);
void write_at(File& file, uint64_t offset, std::span<const std::byte> bytes);

}  // namespace shardfit
