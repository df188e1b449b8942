// Writes the weights and the config.json of a model, for compression, training and merging.
#pragma once

#include <functional>
#include <optional>

#include "base/json.h"
#include "checkpoint/row_blocks.h"
#include "checkpoint/safetensors/shard_writer.h"

namespace shardfit {

/// Produces the bytes of one weight, a row block at a time.
struct TensorProvider {
  RowPartition partition;
  uint64_t scratch_bytes = 0;  ///< The size of the buffer that `write` needs.
  std::function<void(const ShardWriter& files, Range rows, std::byte* scratch)> write;
};

/// Returns a provider that copies a tensor unchanged. `tensor` and `shards` must outlive the
/// provider.
TensorProvider copied_tensor(const TensorInfo& tensor, std::span<const File> shards,
                             bool refuses_nan);

/// A subclass declares the tensors, and supplies their providers. Every byte's position is fixed in
/// advance, so the files do not depend on the order of the work or on the number of threads.
class ModelWriter {
 public:
  virtual ~ModelWriter() = default;

  /// Returns the total size of the weight files, including headers.
  uint64_t file_bytes() const { return ShardWriter::file_bytes(outputs(), shard_bytes_); }
  /// Checks that the disk has space for the weight files plus `extra_bytes`. Then creates or
  /// reopens the weight files.
  void open(const fs::path& folder, uint64_t extra_bytes = 0);
  ShardWriter& files() { return files_.value(); }
  const ShardWriter& files() const { return files_.value(); }

 protected:
  explicit ModelWriter(uint64_t shard_bytes) : shard_bytes_(shard_bytes) {}

  virtual TensorGroups outputs() const = 0;
  /// Runs `count` providers. `provider_at` builds each one on demand, because a model may have a
  /// million tensors. If `threads` is 1, the providers and their row blocks run in order.
  void run_providers(size_t count, const std::function<TensorProvider(size_t)>& provider_at,
                     int threads, std::string_view task, const Reporter& reporter) const;
  /// Completes the weight files, and writes config.json.
  void close(int64_t parameters, const Json& config);

 private:
  uint64_t shard_bytes_;
  fs::path folder_;
  std::optional<ShardWriter> files_;
};

}  // namespace shardfit
