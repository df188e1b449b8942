#include "checkpoint/model_source.h"

#include <algorithm>

#include "base/error.h"
#include "base/limits.h"
#include "base/python_json.h"
#include "base/strings.h"
#include "checkpoint/writer/file_names.h"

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

ModelSource::ModelSource(std::string name, const std::string& revision, Reporter reporter)
    : name_(std::move(name)),
      reporter_(std::move(reporter)),
      files_(hub::open_source(name_, revision, reporter_)) {}

JsonField ModelSource::config() const {
  if (!config_) {
    const std::string model = printable(name_);
    const std::optional<fs::path> path = files_->fetch(kModelConfigFile, limits::kConfigBytes);
    if (!path) fail("{} has no config.json: {}", model, files_->missing_file_hint());
    Json parsed = read_python_json(*path, limits::kConfigBytes);
    if (parsed.get_if<Json::Object>() == nullptr) fail("{}/config.json must hold an object", model);
    config_ = std::move(parsed);
  }
  return {*config_, printable((folder() / kModelConfigFile).string())};
}

JsonField ModelSource::generation_config() const {
  if (!generation_config_) {
    const std::optional<fs::path> path = files_->fetch(kGenerationConfigFile, limits::kConfigBytes);
    generation_config_ = path ? Json::read(*path, limits::kConfigBytes) : Json();
  }
  if (generation_config_->is_null()) return config();
  return {*generation_config_, printable((folder() / kGenerationConfigFile).string())};
}

const Checkpoint& ModelSource::checkpoint() const {
  if (checkpoint_) return *checkpoint_;
  config();  // A missing config is the clearer error for a folder that holds no model.
  return checkpoint_.emplace(files_, reporter_);
}

const ModelSource::Traits& ModelSource::traits() const {
  if (!traits_) traits_ = {config()["model_type"].string_or(""), mtp_name_parts(config())};
  return *traits_;
}

std::string ModelSource::fingerprint() const {
  return checkpoint().fingerprint(*config().json().get_if<Json::Object>());
}

std::string ModelSource::weights_fingerprint(std::span<const File> shards) const {
  return fingerprint() + checkpoint().sample_digest(shards);
}

ModelSource ModelSource::with_unstacked_experts(const std::set<std::string>& kept) const {
  checkpoint();
  ModelSource unstacked = *this;
  unstacked.checkpoint_.value().unstack_experts(kept);
  return unstacked;
}

const TensorInfo* ModelSource::embedding() const {
  for (const auto& [name, tensor] : checkpoint().tensors()) {
    if (is_token_embedding(tensor)) return &tensor;
  }
  return nullptr;
}

TensorRole ModelSource::role_of(const TensorInfo& tensor) const {
  const TensorRole role = shardfit::role_of(tensor, model_type());
  const auto name_contains = [&](const std::string& part) {
    return tensor.name.find(part) != std::string::npos;
  };
  return role != TensorRole::buffer && role != TensorRole::other_parameter &&
                 std::ranges::any_of(traits().mtp_name_parts, name_contains)
             ? TensorRole::tower
             : role;
}

bool ModelSource::can_unstack_experts() const {
  return is_one_of(model_type(), {"deepseek_v3", "gemma4", "gemma4_text", "kimi_k2", "qwen3_5_moe",
                                  "qwen3_5_moe_text", "qwen3_next"});
}

std::vector<const TensorInfo*> ModelSource::tensors() const {
  std::vector<const TensorInfo*> all;
  for (const auto& [name, tensor] : checkpoint().tensors()) all.push_back(&tensor);
  std::ranges::stable_sort(all, in_layer_order, &TensorInfo::name);
  return all;
}

bool ModelSource::is_tied_lm_head(const TensorInfo& tensor) const {
  const TensorInfo* tied = role_of(tensor) == TensorRole::lm_head ? embedding() : nullptr;
  return tied != nullptr && config()["tie_word_embeddings"].boolean_or(true) &&
         checkpoint().tensors_equal(tensor, *tied);
}

std::string code_type(Encoding quantized) {
  return fmt::format("{}{}", quantized <= Encoding::e2m1 ? "fp" : "int", bits_of(quantized));
}

std::string encoding_name(const Matrix& matrix) {
  const Scaling& scaling = matrix.scaling;
  if (!is_quantized(matrix.encoding)) return ascii_lower(unquantized_dtype(matrix.encoding));
  std::string name = code_type(matrix.encoding);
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
