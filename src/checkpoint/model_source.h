// Opens the files of a Hugging Face model of any architecture, without loading its weights.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/json.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/tensor_roles.h"

namespace shardfit {

/// A model of any architecture, known only from its config and its safetensors headers. Each file
/// is read when it is first needed, so a caller can refuse the config before any header is fetched.
/// A source is not thread-safe.
class ModelSource {
 public:
  /// `name` is a folder or a hub id. An empty `revision` means the main branch.
  ModelSource(std::string name, const std::string& revision, Reporter reporter);

  const std::string& name() const { return name_; }
  hub::Source& files() const { return *files_; }
  const fs::path& folder() const { return files_->folder(); }
  std::optional<std::string> commit() const { return files_->commit(); }

  JsonField config() const;
  /// Returns generation_config.json. Without that file, returns config.json, as transformers does.
  JsonField generation_config() const;
  const Checkpoint& checkpoint() const;
  /// Identifies the model in plans. See `Checkpoint::fingerprint`.
  std::string fingerprint() const;
  /// Returns `fingerprint` plus a digest of samples of the weights in `shards`.
  std::string weights_fingerprint(std::span<const File> shards) const;

  const std::string& model_type() const { return traits().model_type; }
  /// Classifies a tensor. The matrices of multi-token prediction (MTP) layers count as `tower`.
  TensorRole role_of(const TensorInfo& tensor) const;
  /// Whether the MoE experts can be saved as one module per expert. Loaders must accept that form
  /// for this model family. The stacked tensors must also have the layout that
  /// `Checkpoint::unstack_experts` expects.
  bool can_unstack_experts() const;
  /// Returns the same model with its experts unstacked, except for the stacks named in `kept`.
  ModelSource with_unstacked_experts(const std::set<std::string>& kept) const;
  /// Returns all tensors sorted by name, with layers in numeric order.
  std::vector<const TensorInfo*> tensors() const;
  /// Returns the first token embedding matrix, or null.
  const TensorInfo* embedding() const;
  /// Whether the tensor is a tied LM head that only duplicates the embedding.
  bool is_tied_lm_head(const TensorInfo& tensor) const;

 private:
  struct Traits {
    std::string model_type;
    std::vector<std::string> mtp_name_parts;  ///< Substrings such as ".layers.61.".
  };
  const Traits& traits() const;

  std::string name_;
  Reporter reporter_;
  std::shared_ptr<hub::Source> files_;
  mutable std::optional<Json> config_;
  mutable std::optional<Json> generation_config_;  // Null if the model has no such file.
  mutable std::optional<Checkpoint> checkpoint_;
  mutable std::optional<Traits> traits_;
};

/// Returns the number of MTP layers after the last decoder layer. The default is 1, so call this
/// only for a family that has such layers.
int64_t count_mtp_layers(const JsonField& config);

/// Returns a name such as "int4" or "fp8".
std::string code_type(Encoding quantized);
/// Returns a short name such as "bf16", "int4_g128", "fp8_channel" or "mxfp4".
std::string encoding_name(const Matrix& matrix);

}  // namespace shardfit
