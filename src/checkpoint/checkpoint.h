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
#include "checkpoint/safetensors.h"
#include "hub/source.h"

namespace shardfit {

/// The tensors of a model, known from its files' headers. No weights are downloaded until `fetch`.
/// Their names are cleaned of what wrappers such as FSDP add.
class Checkpoint {
 public:
  /// The files that count are `model.safetensors`, or else those that the index names.
  explicit Checkpoint(std::shared_ptr<hub::Source> source, const Reporter& reporter = {});

  const std::map<std::string, TensorInfo, std::less<>>& tensors() const { return tensors_; }
  const TensorInfo* find(std::string_view name) const;
  /// The file that holds a tensor, for messages.
  std::string file_of(const TensorInfo& tensor) const;
  std::string folder() const;

  /// From now on, shows each plain stack `experts.gate_up_proj` of [experts, 2 * ffn, hidden] or
  /// `experts.down_proj` outside the towers as the modules `experts.N.gate_proj` and so on. The
  /// stacks that `kept` names stay as they are.
  void unstack_experts(const std::set<std::string>& kept = {});

  /// A digest of the config and of the tensors' names, types and shapes. Saved plans hold it, so
  /// its definition must never change.
  std::string fingerprint(const Json::Object& config) const;

  /// A digest of a few bytes of each tensor, from the files that `fetch` gave.
  std::string sample_digest(std::span<const File> shards) const;

  /// Whether two tensors are equal: judged by samples until `is_local`, and exactly from then on.
  bool equal(const TensorInfo& first, const TensorInfo& second) const;

  /// The bytes of a small tensor, without a download of its file.
  std::string read(const TensorInfo& tensor) const;
  /// A small JSON file beside the weights, if there is one.
  std::optional<Json> read_json(const std::string& file) const;
  /// A file beside the weights, for messages.
  std::string shown(const std::string& file) const;

  int shard_count() const { return static_cast<int>(shards_.size()); }
  bool is_local() const;
  /// Downloads what is missing and opens every shard, as `TensorInfo::shard` numbers them. A shard
  /// that was modified since the first call is an IoError, so that two models are never mixed.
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
  void check_against(const ShardIndex& index) const;
  void clean_names();

  std::shared_ptr<hub::Source> source_;
  std::vector<Shard> shards_;
  std::map<std::string, TensorInfo, std::less<>> tensors_;
  mutable std::once_flag first_fetch_;
  mutable std::vector<int64_t> modification_times_;
};

/// Where some bytes of a checkpoint lie.
struct StoredRange {
  int shard = 0;
  uint64_t offset = 0;
  uint64_t bytes = 0;
};

}  // namespace shardfit
