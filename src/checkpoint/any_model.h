#pragma once

#include <memory>
#include <string>

#include "base/json.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/roles.h"

namespace shardfit {

/// A model of any architecture, known only from its config and its tensors' headers.
class AnyModel {
 public:
  AnyModel(std::shared_ptr<hub::Source> source, const Reporter& reporter);

  hub::Source& source() const { return *source_; }
  const Checkpoint& checkpoint() const { return checkpoint_; }
  JsonField config() const { return {config_, checkpoint_.shown("config.json")}; }
  const std::string& type() const { return type_; }

  /// A layer that predicts further tokens counts as a tower.
  Role role_of(const TensorInfo& tensor) const;
  /// Whether loaders also take this family's experts one by one, and its stacks have them so.
  bool can_unstack_experts() const;
  void unstack_experts(const std::set<std::string>& kept = {}) {
    checkpoint_.unstack_experts(kept);
  }
  /// The tensors, with layers in the order of their numbers.
  std::vector<const TensorInfo*> tensors() const;
  /// The first matrix of tokens' embeddings, or null.
  const TensorInfo* embedding() const { return embedding_; }
  /// Whether a tensor is a head that only repeats the embedding.
  bool is_tied_copy(const TensorInfo& tensor) const;

 private:
  std::shared_ptr<hub::Source> source_;
  Json config_;
  Checkpoint checkpoint_;
  std::string type_;
  std::vector<std::string> predictors_;  // Parts of their tensors' names.
  const TensorInfo* embedding_ = nullptr;
};

/// The layers after the last that predict further tokens, in a family that has them.
int64_t count_predictors(const JsonField& config);

/// "bf16", "int4_g128", "fp8_channel", "mxfp4".
std::string encoding_name(const Matrix& matrix);

}  // namespace shardfit
