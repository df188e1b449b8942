// Opens a Hugging Face model of any architecture, without loading its weights.
#pragma once

#include <memory>
#include <string>

#include "base/json.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/tensor_roles.h"

namespace shardfit {

/// A model of any architecture, known only from its config and its safetensors headers.
class ModelSource {
 public:
  ModelSource(std::shared_ptr<hub::Source> source, const Reporter& reporter);

  hub::Source& source() const { return *source_; }
  const Checkpoint& checkpoint() const { return checkpoint_; }
  JsonField config() const { return {config_, checkpoint_.display_path("config.json")}; }
  const std::string& model_type() const { return model_type_; }

  /// Classifies a tensor. The matrices of multi-token prediction (MTP) layers count as `tower`.
  TensorRole role_of(const TensorInfo& tensor) const;
  /// Whether loaders accept this family's MoE experts as separate modules, and its stacked tensors
  /// have the layout that `unstack_experts` expects.
  bool can_unstack_experts() const;
  void unstack_experts(const std::set<std::string>& kept = {}) {
    checkpoint_.unstack_experts(kept);
  }
  /// Returns all tensors sorted by name, with layers in numeric order.
  std::vector<const TensorInfo*> tensors() const;
  /// Returns the first token embedding matrix, or null.
  const TensorInfo* embedding() const { return embedding_; }
  /// Whether the tensor is a tied LM head that only duplicates the embedding.
  bool is_tied_lm_head(const TensorInfo& tensor) const;

 private:
  std::shared_ptr<hub::Source> source_;
  Json config_;
  Checkpoint checkpoint_;
  std::string model_type_;
  std::vector<std::string> mtp_name_parts_;  ///< Substrings such as ".layers.61.".
  const TensorInfo* embedding_ = nullptr;
};

/// Returns the number of MTP layers after the last decoder layer. The default is 1, so call this
/// only for a family that has such layers.
int64_t count_mtp_layers(const JsonField& config);

/// Returns a short name such as "bf16", "int4_g128", "fp8_channel" or "mxfp4".
std::string encoding_name(const Matrix& matrix);

}  // namespace shardfit
