#include "compress/any_model.h"

#include <algorithm>
#include <initializer_list>

#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"
#include "checkpoint/safetensors_writer.h"
#include "checkpoint/stored_weight.h"

namespace shardfit {
namespace {

using Words = std::initializer_list<std::string_view>;

bool is_one_of(std::string_view text, Words words) {
  return std::ranges::count(words, text) > 0;
}

bool mentions(std::string_view text, Words words) {
  return std::ranges::any_of(
      words, [&](std::string_view word) { return text.find(word) != std::string_view::npos; });
}

Json read_config(hub::Source& source) {
  const std::string folder = printable(source.folder().string());
  const std::optional<fs::path> path = source.fetch("config.json", limits::kConfigBytes);
  if (!path) fail("{} has no config.json: {}", folder, source.absence_hint());
  Json config = Json::read(*path, limits::kConfigBytes);
  if (config.get_if<Json::Object>() == nullptr) fail("{}/config.json must hold an object", folder);
  return config;
}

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

bool is_token_table(std::string_view leaf) {
  return is_one_of(leaf, {"embed_tokens", "wte", "word_embeddings", "tok_embeddings", "embed_in",
                          "embeddings", "tokens_embed", "shared"});
}

/// A list whose members are themselves the matrices, such as `lm_heads.0`, holds no blocks.
bool is_in_block(std::string_view module) {
  return std::ranges::any_of(split(parent_of(module), '.'), [](std::string_view segment) {
    return parse_integer(segment).has_value();
  });
}

bool is_router(std::string_view module, const TensorInfo& tensor) {
  // Some dense models call their MLP's gate just that. Unlike a router, it widens its input.
  const bool is_gate = leaf_of(module) == "gate" || leaf_of(parent_of(module)) == "gate";
  return mentions(module, {"router", "expert_gate"}) ||
         (is_gate && tensor.shape[0] <= tensor.shape[1]);
}

}  // namespace

AnyModel::AnyModel(std::shared_ptr<hub::Source> source, const Reporter& reporter)
    : source_(std::move(source)),
      config_(read_config(*source_)),
      checkpoint_(source_, reporter),
      type_(config()["model_type"].string_or("")) {
  for (const auto& [name, tensor] : checkpoint_.tensors()) {
    if (embedding_ == nullptr && role_of(tensor) == Role::embedding &&
        is_token_table(leaf_of(parent_of(name)))) {
      embedding_ = &tensor;
    }
  }
}

Role AnyModel::role_of(const TensorInfo& tensor) const {
  if (is_buffer(tensor)) return Role::buffer;
  const std::string_view module = parent_of(tensor.name);
  const std::string_view leaf = leaf_of(module);
  const bool in_tower = !tower_of(module).empty();
  if (tensor.shape.size() == 3 && !in_tower && mentions(module, {"expert", "moe"})) {
    return Role::stacked_experts;
  }
  if (tensor.shape.size() != 2 || leaf_of(tensor.name) != "weight" || mentions(leaf, {"norm"})) {
    return Role::other;
  }
  if (in_tower) return Role::tower;
  if (!is_in_block(module)) {
    if (is_one_of(leaf, {"lm_head", "embed_out", "output", "output_layer"})) return Role::head;
    return is_token_table(leaf) ||
                   is_one_of(leaf, {"wpe", "embed_positions", "position_embeddings"})
               ? Role::embedding
               : Role::unplaced;
  }
  if (mentions(leaf, {"embed", "attention_bias"}) || leaf == "head") return Role::unplaced;
  if (is_router(module, tensor)) return Role::router;
  const bool transposes =
      is_one_of(type_, {"gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer"});
  return transposes ? Role::conv1d : Role::linear;
}

std::vector<const TensorInfo*> AnyModel::tensors() const {
  std::vector<const TensorInfo*> all;
  for (const auto& [name, tensor] : checkpoint_.tensors()) all.push_back(&tensor);
  std::ranges::stable_sort(all, in_layer_order, &TensorInfo::name);
  return all;
}

bool AnyModel::is_tied_copy(const TensorInfo& tensor) const {
  return embedding_ != nullptr && role_of(tensor) == Role::head &&
         config()["tie_word_embeddings"].boolean_or(true) && checkpoint_.equal(tensor, *embedding_);
}

std::string_view parent_of(std::string_view name) {
  const size_t dot = name.rfind('.');
  return name.substr(0, dot == std::string_view::npos ? 0 : dot);
}

std::string_view leaf_of(std::string_view name) {
  return name.substr(name.rfind('.') + 1);
}

std::string_view tower_of(std::string_view name) {
  for (const std::string_view segment : split(name, '.')) {
    if (mentions(segment, {"vision", "visual", "image", "video", "audio", "speech", "tower",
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

std::string encoding_name(const Matrix& matrix) {
  const Scaling& scaling = matrix.scaling;
  if (!is_quantized(matrix.encoding)) return ascii_lower(plain_dtype(matrix.encoding));
  const bool is_float = matrix.encoding <= Encoding::e2m1;
  std::string name = fmt::format("{}{}", is_float ? "fp" : "int", bits_of(matrix.encoding));
  if (scaling.divided) return "nv" + name;
  if (scaling.type == ScaleType::e8m0 && scaling.block_rows == 1) return "mx" + name;
  if (scaling.zero_points) name += "_asym";
  const bool whole_rows = scaling.group == matrix.columns;
  if (scaling.block_rows == 1) {
    return whole_rows ? name + "_channel" : fmt::format("{}_g{}", name, scaling.group);
  }
  if (whole_rows && scaling.block_rows == matrix.rows) return name + "_tensor";
  return fmt::format("{}_block{}x{}", name, scaling.block_rows, scaling.group);
}

}  // namespace shardfit
