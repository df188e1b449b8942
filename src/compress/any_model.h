#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "base/json.h"
#include "checkpoint/checkpoint.h"

namespace shardfit {

/// What a tensor is for, as far as names, shapes and the config tell.
enum class Role {
  linear,           ///< The matrix of a linear layer in a block of the language model.
  conv1d,           ///< The same, but stored transposed, as GPT-2 does.
  stacked_experts,  ///< The matrices of all experts, with the expert as the first axis.
  router,
  embedding,
  head,
  tower,     ///< A matrix for images or sound, or of a model that drafts tokens.
  unplaced,  ///< Another matrix outside the blocks.
  other,     ///< A parameter that is no layer's matrix: a bias, a norm, a convolution.
  buffer,    ///< No parameter.
};

/// A model of any architecture, known only from its config and its tensors' headers.
class AnyModel {
 public:
  AnyModel(std::shared_ptr<hub::Source> source, const Reporter& reporter);

  hub::Source& source() const { return *source_; }
  const Checkpoint& checkpoint() const { return checkpoint_; }
  JsonField config() const { return {config_, checkpoint_.shown("config.json")}; }
  const std::string& type() const { return type_; }

  Role role_of(const TensorInfo& tensor) const;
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
  const TensorInfo* embedding_ = nullptr;
};

/// A dotted name without its last segment, and that segment.
std::string_view parent_of(std::string_view name);
std::string_view leaf_of(std::string_view name);
/// The first segment that puts a name in a tower, if any.
std::string_view tower_of(std::string_view name);
/// As `<` on text, except that "layers.9" comes before "layers.10".
bool in_layer_order(std::string_view first, std::string_view second);

/// "bf16", "int4_g128", "fp8_channel", "mxfp4".
std::string encoding_name(const Matrix& matrix);

}  // namespace shardfit
