// Classifies tensors by name and shape, for checkpoints whose architecture is not known.
#pragma once

#include <initializer_list>
#include <optional>
#include <string_view>

#include "checkpoint/safetensors/header.h"

namespace shardfit {

/// What a tensor is for, as far as its name, its shape and the config tell.
enum class TensorRole {
  linear,           ///< Weight of a linear layer in a decoder block.
  conv1d,           ///< Like `linear`, but stored transposed, as in GPT-2.
  stacked_experts,  ///< Weights of all MoE experts, with the expert as the first axis.
  router,
  embedding,
  lm_head,
  tower,            ///< A matrix of a vision or audio encoder, or of an MTP layer.
  other_matrix,     ///< Any other matrix.
  other_parameter,  ///< A parameter that is not a matrix: a bias, a norm or a convolution.
  buffer,           ///< Not a parameter.
};

TensorRole role_of(const TensorInfo& tensor, std::string_view model_type);
bool is_token_embedding(const TensorInfo& tensor);

/// Returns a dotted name without its last segment.
std::string_view parent_of(std::string_view name);
/// Returns the last segment of a dotted name.
std::string_view leaf_of(std::string_view name);
/// Returns the first segment of a dotted name that is a number, such as the index of its layer.
std::optional<int64_t> first_index_in(std::string_view name);
/// Returns the first segment of a dotted name that indicates `TensorRole::tower`, such as "visual"
/// or "mtp". Returns an empty string if there is none.
std::string_view tower_of(std::string_view name);
/// Compares names like `<`, except that "layers.9" comes before "layers.10".
bool in_layer_order(std::string_view first, std::string_view second);

using Words = std::initializer_list<std::string_view>;
bool is_one_of(std::string_view text, Words words);
/// Whether any of the words is a substring of the text.
bool contains_any(std::string_view text, Words words);

}  // namespace shardfit
