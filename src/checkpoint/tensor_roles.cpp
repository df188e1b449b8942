#include "checkpoint/tensor_roles.h"

#include <algorithm>

#include "base/strings.h"
#include "checkpoint/formats/stored_weight.h"

namespace shardfit {
namespace {

bool is_buffer(const TensorInfo& tensor) {
  const std::string_view leaf = leaf_of(tensor.name);
  const bool is_float = tensor.dtype.starts_with('F') || tensor.dtype == "BF16";
  const bool is_causal_mask = leaf == "bias" && tensor.shape.size() == 4;
  return (!is_float && leaf != "weight") || is_causal_mask || is_activation_scale(tensor.name) ||
         is_one_of(leaf,
                   {"inv_freq", "cos_cached", "sin_cached", "masked_bias", "causal_mask",
                    "running_mean", "running_var", "e_score_correction_bias", "final_logits_bias",
                    "layer_scalar", "input_min", "input_max", "output_min", "output_max"});
}

bool is_token_embedding_name(std::string_view leaf) {
  return is_one_of(leaf, {"embed_tokens", "wte", "word_embeddings", "tok_embeddings", "embed_in",
                          "embeddings", "tokens_embed", "shared"});
}

bool is_router(std::string_view module, const TensorInfo& tensor) {
  // Some dense models name their MLP's gate projection `gate`. Unlike an MoE router, it has more
  // outputs than inputs.
  const bool is_gate = leaf_of(module) == "gate" || leaf_of(parent_of(module)) == "gate";
  return contains_any(module, {"router", "expert_gate"}) ||
         (is_gate && tensor.shape[0] <= tensor.shape[1]);
}

}  // namespace

TensorRole role_of(const TensorInfo& tensor, std::string_view model_type) {
  if (is_buffer(tensor)) return TensorRole::buffer;
  const std::string_view module = parent_of(tensor.name);
  const std::string_view leaf = leaf_of(module);
  const bool in_tower = !tower_of(module).empty();
  if (tensor.shape.size() == 3 && !in_tower && contains_any(module, {"expert", "moe"})) {
    return TensorRole::stacked_experts;
  }
  if (tensor.shape.size() != 2 || leaf_of(tensor.name) != "weight" ||
      contains_any(leaf, {"norm"})) {
    return TensorRole::other_parameter;
  }
  if (in_tower) return TensorRole::tower;
  // A list whose members are themselves the matrices, such as `lm_heads.0`, holds no blocks.
  if (!first_index_in(parent_of(module))) {
    if (is_one_of(leaf, {"lm_head", "embed_out", "output", "output_layer"}))
      return TensorRole::lm_head;
    return is_token_embedding_name(leaf) ||
                   is_one_of(leaf, {"wpe", "embed_positions", "position_embeddings"})
               ? TensorRole::embedding
               : TensorRole::other_matrix;
  }
  if (contains_any(leaf, {"embed", "attention_bias"}) || leaf == "head")
    return TensorRole::other_matrix;
  // transformers' dequantizers mistake such a layer's name for its tensor's, and drop its scales.
  if (leaf.ends_with("_weight")) return TensorRole::other_matrix;
  if (is_router(module, tensor)) return TensorRole::router;
  const bool uses_conv1d =
      is_one_of(model_type, {"gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer"});
  return uses_conv1d ? TensorRole::conv1d : TensorRole::linear;
}

bool is_token_embedding(const TensorInfo& tensor) {
  return is_token_embedding_name(leaf_of(parent_of(tensor.name))) &&
         role_of(tensor, "") == TensorRole::embedding;
}

std::string_view parent_of(std::string_view name) {
  const size_t dot = name.rfind('.');
  return name.substr(0, dot == std::string_view::npos ? 0 : dot);
}

std::string_view leaf_of(std::string_view name) {
  return name.substr(name.rfind('.') + 1);
}

std::optional<int64_t> first_index_in(std::string_view name) {
  for (const std::string_view segment : split(name, '.')) {
    if (const std::optional<int64_t> number = parse_integer(segment)) return number;
  }
  return std::nullopt;
}

std::string_view tower_of(std::string_view name) {
  for (const std::string_view segment : split(name, '.')) {
    if (contains_any(segment, {"vision", "visual", "image", "video", "audio", "speech", "tower",
                               "projector", "connector", "resampler", "multi_modal"}) ||
        is_one_of(segment, {"vit", "vpm", "mtp", "talker", "token2wav", "vqmodel"})) {
      return segment;
    }
  }
  return {};
}

bool in_layer_order(std::string_view first, std::string_view second) {
  const auto key = [](std::string_view segment) {
    return std::pair(parse_integer(segment), segment);
  };
  return std::ranges::lexicographical_compare(split(first, '.'), split(second, '.'), {}, key, key);
}

bool is_one_of(std::string_view text, Words words) {
  return std::ranges::count(words, text) > 0;
}

bool contains_any(std::string_view text, Words words) {
  return std::ranges::any_of(
      words, [&](std::string_view word) { return text.find(word) != std::string_view::npos; });
}

}  // namespace shardfit
