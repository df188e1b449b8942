// Lists the tensors in a model's safetensors shards, and opens the shards on demand.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/file.h"
#include "base/json.h"
#include "checkpoint/safetensors/header.h"
#include "hub/source.h"

namespace shardfit {

/// The tensors of a model, known from the safetensors headers. No shard is downloaded until
/// `fetch`. Tensor names are stripped of the segments that training wrappers such as FSDP add.
class Checkpoint {
 public:
  /// Uses `model.safetensors` if it exists, and otherwise the shards that the index names.
  explicit Checkpoint(std::shared_ptr<hub::Source> source, const Reporter& reporter = {});

  const std::map<std::string, TensorInfo, std::less<>>& tensors() const { return tensors_; }
  const TensorInfo* find(std::string_view name) const;
  /// Returns the path of the tensor's shard, for messages.
  std::string file_of(const TensorInfo& tensor) const;
  std::string folder() const;

  /// Replaces the stacked MoE tensors `experts.gate_up_proj` ([experts, 2 * ffn, hidden]) and
  /// `experts.down_proj` with one tensor per expert, named `experts.N.gate_proj.weight` and so on.
  /// The tensors named in `kept` stay stacked, and so do those of a vision or audio encoder.
  void unstack_experts(const std::set<std::string>& kept = {});

  /// Returns a digest of the config and of the tensors' names, dtypes and shapes. Saved plans store
  /// this digest, so its definition must never change.
  std::string fingerprint(const Json::Object& config) const;

  /// Returns a digest of a few bytes sampled from the tensors. `shards` comes from `fetch`.
  std::string sample_digest(std::span<const File> shards) const;

  /// Compares two tensors. The comparison is exact if `is_local`, and uses samples otherwise.
  bool tensors_equal(const TensorInfo& first, const TensorInfo& second) const;

  /// Returns the bytes of a small tensor without downloading its shard.
  std::string read(const TensorInfo& tensor) const;
  /// Reads a small JSON file in the model's folder, if the file exists.
  std::optional<Json> read_json(const std::string& file) const;
  /// Returns the path of a file in the model's folder, for messages.
  std::string display_path(const std::string& file) const;

  int shard_count() const { return static_cast<int>(shards_.size()); }
  bool is_local() const;
  /// Downloads the missing shards and opens all shards, indexed by `TensorInfo::shard`. Throws
  /// IoError if a shard was modified since the first call, so that weights from two models are
  /// never mixed.
  std::vector<File> fetch() const;

 private:
  struct Shard {
    std::string name;
    uint64_t bytes = 0;
    uint64_t header_bytes = 0;
    size_t header_hash = 0;
  };

  void add_shards(const Reporter& reporter);
  void add_shard(const std::string& name);
  void strip_wrapper_names();

  std::shared_ptr<hub::Source> source_;
  std::vector<Shard> shards_;
  std::map<std::string, TensorInfo, std::less<>> tensors_;
  struct FirstFetch {
    std::once_flag once;
    std::vector<int64_t> modification_times;
  };
  std::shared_ptr<FirstFetch> first_fetch_ = std::make_shared<FirstFetch>();  // Copies share it.
};

/// A range of bytes in one shard of a checkpoint.
struct StoredRange {
  int shard = 0;
  uint64_t offset = 0;
  uint64_t bytes = 0;
};

}  // namespace shardfit
