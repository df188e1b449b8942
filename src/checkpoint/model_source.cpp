#include "checkpoint/model_source.h"

#include <algorithm>

#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"
#include "checkpoint/config_file.h"
#include "checkpoint/safetensors/stream_writer.h"

namespace shardfit {
namespace {

/// DeepSeek and similar families store their MTP layers as extra decoder layers.
std::vector<std::string> mtp_name_parts(const JsonField& root) {
  const JsonField config = root["text_config"].is<Json::Object>() ? root["text_config"] : root;
  const JsonField layers = config["num_hidden_layers"];
  const bool has_mtp_layers =
      config["num_nextn_predict_layers"].given() || config["num_mtp_layers"].given();
  if (!has_mtp_layers || !layers.is<int64_t>()) return {};
  std::vector<std::string> parts;
  for (int64_t i = 0; i < count_mtp_layers(config); ++i) {
    parts.push_back(fmt::format(".layers.{}.", layers.integer(0, INT32_MAX) + i));
  }
  return parts;
}

}  // namespace

int64_t count_mtp_layers(const JsonField& config) {
  return config["num_nextn_predict_layers"].integer_or(
      config["num_mtp_layers"].integer_or(1, 0, limits::kLayers), 0, limits::kLayers);
}

ModelSource::ModelSource(std::shared_ptr<hub::Source> source, const Reporter& reporter)
    : source_(std::move(source)),
      config_(read_config(*source_, source_->folder().string())),
      checkpoint_(source_, reporter),
      model_type_(config()["model_type"].string_or("")),
      mtp_name_parts_(mtp_name_parts(config())) {
  for (const auto& [name, tensor] : checkpoint_.tensors()) {
    if (embedding_ == nullptr && is_token_embedding(tensor)) embedding_ = &tensor;
  }
}

TensorRole ModelSource::role_of(const TensorInfo& tensor) const {
  const TensorRole role = shardfit::role_of(tensor, model_type_);
  const auto name_contains = [&](const std::string& part) {
    return tensor.name.find(part) != std::string::npos;
  };
  return role != TensorRole::buffer && role != TensorRole::other_parameter &&
                 std::ranges::any_of(mtp_name_parts_, name_contains)
             ? TensorRole::tower
             : role;
}

bool ModelSource::can_unstack_experts() const {
  return is_one_of(model_type_, {"deepseek_v3", "gemma4", "gemma4_text", "kimi_k2", "qwen3_5_moe",
                                 "qwen3_5_moe_text", "qwen3_next"});
}

std::vector<const TensorInfo*> ModelSource::tensors() const {
  std::vector<const TensorInfo*> all;
  for (const auto& [name, tensor] : checkpoint_.tensors()) all.push_back(&tensor);
  std::ranges::stable_sort(all, in_layer_order, &TensorInfo::name);
  return all;
}

bool ModelSource::is_tied_lm_head(const TensorInfo& tensor) const {
  return embedding_ != nullptr && role_of(tensor) == TensorRole::lm_head &&
         config()["tie_word_embeddings"].boolean_or(true) &&
         checkpoint_.tensors_equal(tensor, *embedding_);
}

std::string encoding_name(const Matrix& matrix) {
  const Scaling& scaling = matrix.scaling;
  if (!is_quantized(matrix.encoding)) return ascii_lower(unquantized_dtype(matrix.encoding));
  const bool is_float = matrix.encoding <= Encoding::e2m1;
  std::string name = fmt::format("{}{}", is_float ? "fp" : "int", bits_of(matrix.encoding));
  if (scaling.has_global_scale) return "nv" + name;
  if (scaling.type == ScaleType::e8m0 && scaling.block_rows == 1) return "mx" + name;
  if (scaling.zero_points) name += "_asym";
  const bool per_channel = scaling.group == matrix.columns;
  if (scaling.block_rows == 1) {
    return per_channel ? name + "_channel" : fmt::format("{}_g{}", name, scaling.group);
  }
  if (per_channel && scaling.block_rows == matrix.rows) return name + "_tensor";
  return fmt::format("{}_block{}x{}", name, scaling.block_rows, scaling.group);
}

}  // namespace shardfit
