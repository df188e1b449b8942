// Temporary files on disk, for data that does not fit in memory.
#pragma once

#include "base/file.h"

namespace shardfit {

/// Returns the folder for temporary files, which is on a disk and never in memory.
fs::path spill_folder();
/// Opens an unnamed file on a disk that has room for `bytes`. `SHARDFIT_SPILL_DIR` sets the folder.
File open_spill_file(uint64_t bytes);
void write_at(File& file, uint64_t offset, std::span<const std::byte> bytes);

}  // namespace shardfit
