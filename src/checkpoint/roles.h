#pragma once

#include <initializer_list>
#include <string_view>

#include "checkpoint/safetensors.h"

// What names and shapes tell of a checkpoint whose architecture is not known.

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

Role role_of(const TensorInfo& tensor, std::string_view model_type);
/// Whether it is a matrix of tokens' embeddings.
bool is_token_table(const TensorInfo& tensor);

/// A dotted name without its last segment, and that segment.
std::string_view parent_of(std::string_view name);
std::string_view leaf_of(std::string_view name);
/// The first segment that puts a name in a tower, if any.
std::string_view tower_of(std::string_view name);
/// As `<` on text, except that "layers.9" comes before "layers.10".
bool in_layer_order(std::string_view first, std::string_view second);

using Words = std::initializer_list<std::string_view>;
bool is_one_of(std::string_view text, Words words);
/// Whether any of the words is a part of the text.
bool mentions(std::string_view text, Words words);

}  // namespace shardfit
