#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "base/file.h"
#include "checkpoint/safetensors.h"

namespace shardfit {

/// Writes the weight files of a model. The tensors are declared first; then any number of threads
/// write their bytes, in any order. No file has a header until `finish`.
class CheckpointWriter {
 public:
  /// The tensors of one group stay in one shard. A shard is larger than `shard_bytes` only if it
  /// holds a single group. What the files hold already is kept.
  CheckpointWriter(fs::path folder, const std::vector<std::vector<TensorInfo>>& groups,
                   uint64_t shard_bytes);

  /// Of the files that those arguments make, with their headers.
  static uint64_t file_bytes(const std::vector<std::vector<TensorInfo>>& groups,
                             uint64_t shard_bytes);

  void write(const std::string& tensor, uint64_t offset, std::span<const std::byte> bytes) const;
  /// Of what the files now hold for a tensor.
  std::string digest(const std::string& tensor) const;
  /// Makes what has been written durable.
  void sync();
  /// Does that, and adds an index if there are several.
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
