#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "hub/source.h"
#include "shardfit/compress.h"

namespace shardfit {

/// Given the memory that each thread takes, says how many may run, or throws if none can.
using ThreadAllowance = std::function<int(uint64_t thread_bytes)>;

CompressReport compress_model(std::shared_ptr<hub::Source> source, const CompressOptions& options,
                              const ThreadAllowance& allow_threads, const Reporter& reporter);

}  // namespace shardfit
