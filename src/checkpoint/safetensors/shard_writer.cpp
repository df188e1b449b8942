#include "checkpoint/safetensors/shard_writer.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "base/error.h"
#include "checkpoint/safetensors/stream_writer.h"
#include "checkpoint/writer/file_names.h"
#include "hub/checksum.h"

namespace shardfit {
namespace {

uint64_t element_bytes(const TensorInfo& tensor) {
  return tensor.bytes == 0 ? 0 : tensor.bytes / element_count(tensor.shape);
}

TensorGroups assign_shards(const TensorGroups& groups, uint64_t shard_bytes) {
  TensorGroups shards(1);
  uint64_t filled = 0;
  for (const std::vector<TensorInfo>& group : groups) {
    uint64_t bytes = 0;
    for (const TensorInfo& tensor : group) bytes += tensor.bytes;
    if (filled > 0 && filled + bytes > shard_bytes) {
      shards.emplace_back();
      filled = 0;
    }
    shards.back().insert(shards.back().end(), group.begin(), group.end());
    filled += bytes;
  }
  // With the widest types first, each tensor is aligned for readers that map the file.
  for (auto& tensors : shards) std::ranges::stable_sort(tensors, std::greater(), element_bytes);
  return shards;
}

}  // namespace

ShardWriter::ShardWriter(fs::path folder, const TensorGroups& groups, uint64_t shard_bytes)
    : folder_(std::move(folder)) {
  TensorGroups shards = assign_shards(groups, shard_bytes);
  for (std::vector<TensorInfo>& tensors : shards) {
    const int shard = static_cast<int>(files_.size());
    const std::string number =
        shards.size() == 1 ? "" : fmt::format("-{:05}-of-{:05}", shard + 1, shards.size());
    files_.emplace_back(folder_ / ("model" + number + ".safetensors"), O_RDWR | O_CREAT);
    uint64_t at = headers_.emplace_back(safetensors_header(tensors)).size();
    for (TensorInfo& tensor : tensors) {
      tensor.shard = shard;
      tensor.offset = at;
      at += tensor.bytes;
      tensor_bytes_ += tensor.bytes;
      if (tensors_.emplace(tensor.name, tensor).second) continue;
      fail("tensor {} would be written twice; the model seems to be partly quantized already",
           quote(tensor.name));
    }
  }
}

uint64_t ShardWriter::file_bytes(const TensorGroups& groups, uint64_t shard_bytes) {
  uint64_t bytes = 0;
  for (const std::vector<TensorInfo>& tensors : assign_shards(groups, shard_bytes)) {
    bytes += safetensors_header(tensors).size();
    for (const TensorInfo& tensor : tensors) bytes += tensor.bytes;
  }
  return bytes;
}

void ShardWriter::write(const std::string& tensor, uint64_t offset,
                        std::span<const std::byte> bytes) const {
  const TensorInfo& target = tensors_.at(tensor);
  if (offset + bytes.size() > target.bytes) fail<Error>("wrote past the end of {}", quote(tensor));
  const File& file = files_[target.shard];
  const auto start = static_cast<off_t>(target.offset + offset);
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count = ::pwrite(file.descriptor(), &bytes[done], bytes.size() - done,
                                   start + static_cast<off_t>(done));
    if (count < 0 && errno != EINTR) fail_on_file("write", file.path());
    done += std::max<ssize_t>(count, 0);
  }
  // Starting writeback early overlaps disk I/O with quantization, and keeps dirty pages from piling
  // up.
  constexpr size_t kMinWritebackBytes = size_t{1} << 17;
  if (bytes.size() < kMinWritebackBytes) return;
  ::sync_file_range(file.descriptor(), start, std::ssize(bytes), SYNC_FILE_RANGE_WRITE);
}

std::string ShardWriter::digest(const std::string& tensor) const {
  const TensorInfo& stored = tensors_.at(tensor);
  return hub::sha256_of(files_[stored.shard], stored.offset, stored.bytes);
}

void ShardWriter::sync() {
  for (File& file : files_) file.sync();
}

void ShardWriter::finish(int64_t parameters) {
  for (size_t shard = 0; shard < files_.size(); ++shard) files_[shard].write(headers_[shard]);
  sync();
  if (files_.size() == 1) return;
  Json::Object weight_map;
  for (const auto& [name, tensor] : tensors_) {
    weight_map.emplace_back(name, files_[tensor.shard].path().filename().string());
  }
  const Json index = Json::Object{
      {"metadata", Json::Object{{"total_parameters", parameters}, {"total_size", tensor_bytes_}}},
      {"weight_map", std::move(weight_map)}};
  write_file(folder_ / kShardIndexFile, index.dump(2) + "\n");
}

}  // namespace shardfit
