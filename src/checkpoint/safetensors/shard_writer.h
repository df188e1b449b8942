// Writes a model's safetensors shards and their index, from many threads at once.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "base/file.h"
#include "checkpoint/safetensors/header.h"

namespace shardfit {

/// Groups of tensors. A group is never split across shards.
using TensorGroups = std::vector<std::vector<TensorInfo>>;

/// The constructor declares all tensors. Any number of threads may then write their bytes, in any
/// order. No file has a header until `finish`.
class ShardWriter {
 public:
  /// A shard exceeds `shard_bytes` only if it holds a single group. Existing file contents are
  /// kept, so that a run can resume.
  ShardWriter(fs::path folder, const TensorGroups& groups, uint64_t shard_bytes);

  /// Returns the total size of the files that these arguments would produce, including headers.
  static uint64_t file_bytes(const TensorGroups& groups, uint64_t shard_bytes);

  void write(const std::string& tensor, uint64_t offset, std::span<const std::byte> bytes) const;
  /// Returns a digest of the bytes that are currently on disk for the tensor.
  std::string digest(const std::string& tensor) const;
  void sync();
  /// Writes the headers, flushes the files, and adds an index if there are several shards.
  void finish(int64_t parameters);

  uint64_t tensor_bytes() const { return tensor_bytes_; }

 private:
  fs::path folder_;
  std::vector<File> files_;
  std::vector<std::string> headers_;
  std::map<std::string, TensorInfo> tensors_;
  uint64_t tensor_bytes_ = 0;
};

}  // namespace shardfit
