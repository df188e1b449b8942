#include "checkpoint/formats/adapter_files.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"
#include "checkpoint/config_fields.h"
#include "checkpoint/module_names.h"
#include "checkpoint/tensor_roles.h"

namespace shardfit {
namespace {

// The options that are read, and those that only record how the adapter was created or trained.
const Words kKnownOptions = {"peft_type",
                             "r",
                             "lora_alpha",
                             "use_rslora",
                             "rank_pattern",
                             "alpha_pattern",
                             "bias",
                             "target_modules",
                             "exclude_modules",
                             "layers_to_transform",
                             "layers_pattern",
                             "task_type",
                             "init_lora_weights",
                             "fan_in_fan_out",
                             "lora_dropout",
                             "base_model_name_or_path",
                             "revision",
                             "auto_mapping",
                             "inference_mode",
                             "peft_version",
                             "megatron_core",
                             "qalora_group_size",
                             "loftq_config",
                             "eva_config",
                             "runtime_config",
                             "ensure_weight_tying"};

constexpr const char* kBaseKey = "shardfit_base";

bool matches_fully(const std::string& expression, const JsonField& field, std::string_view module) {
  return ModulePattern(fmt::format("re:(?:{})$", expression), field.where()).matches_name(module);
}

/// `field` is a list of name endings, or one regular expression.
bool lists_module(const JsonField& field, const std::string& module) {
  if (!field.given()) return false;
  if (field.is<std::string>()) {
    return ascii_lower(field.string()) == "all-linear" ||
           matches_fully(field.string(), field, module);
  }
  return std::ranges::any_of(field.items(), [&](const JsonField& item) {
    return ends_with_segments(module, item.string());
  });
}

bool is_in_layers(const JsonField& layers, std::string_view module) {
  if (!layers.given() || layers.json() == Json::Array()) return true;
  const std::optional<int64_t> number = first_index_in(module);
  return number && std::ranges::any_of(one_or_many(layers), [&](const JsonField& layer) {
           return layer.integer(0, INT32_MAX) == number;
         });
}

fs::path fetch_required(hub::Source& source, const char* name, uint64_t limit) {
  const std::optional<fs::path> path = source.fetch(name, limit);
  if (path) return *path;
  fail("the adapter {} has no {}: {}", printable(source.folder().string()), name,
       source.missing_file_hint());
}

AdapterBaseModel read_base_model(const File& file,
                                 const std::map<std::string, TensorInfo>& tensors) {
  if (tensors.empty()) return {};
  constexpr uint64_t kLengthBytes = 8;
  const std::string where = printable(file.path().string());
  const auto start = [](const auto& entry) { return entry.second.offset; };
  std::string text(start(*std::ranges::min_element(tensors, {}, start)) - kLengthBytes, '\0');
  file.read_at(kLengthBytes, std::as_writable_bytes(std::span(text)));
  if (text.find(kBaseKey) == std::string::npos) return {};
  const Json header = Json::parse(text, where);
  const JsonField stored = JsonField(header, where)["__metadata__"][kBaseKey];
  const Json record = Json::parse(stored.string(), stored.where());
  const JsonField root(record, stored.where());
  AdapterBaseModel base{root["digest"].string(), root["quantize"].string_or(""),
                        root["quantize_head"].string_or("")};
  if (root["group_size"].given()) base.group_size = root["group_size"].integer(-1, INT32_MAX);
  for (const JsonField& token : root["end_tokens"].items())
    base.end_tokens.push_back(static_cast<TokenId>(token.integer(0, limits::kVocabulary)));
  return base;
}

}  // namespace

bool ends_with_segments(std::string_view module, std::string_view ending) {
  return module == ending || module.ends_with("." + std::string(ending));
}

AdapterConfig::AdapterConfig(Json document, std::string where)
    : document_(std::move(document)), where_(std::move(where)) {
  const auto require = [&](const char* key, const char* only) {
    if (field(key).string_or(only) == only) return;
    field(key).reject(
        fmt::format("is {}, but only '{}' is supported", quote(field(key).string()), only));
  };
  field("peft_type").string();
  require("peft_type", "LORA");
  require("task_type", "CAUSAL_LM");
  require("bias", "none");
  for (const auto& [key, value] : JsonField(document_, where_).members()) {
    if (is_one_of(key, kKnownOptions) || is_unset(value)) continue;
    value.reject("is set, but that option is not supported; merge this adapter with PEFT");
  }
  const JsonField init = field("init_lora_weights");
  if (init.is<std::string>() && !is_one_of(init.string(), {"gaussian", "eva", "orthogonal"})) {
    init.reject(
        fmt::format("is {}, which changes the model's own weights; have PEFT save it as plain LoRA",
                    quote(init.string())));
  }
}

AdapterConfig::AdapterConfig(int64_t rank, double alpha,
                             const std::vector<std::string>& target_modules, bool conv1d,
                             const std::string& base_model)
    : AdapterConfig(
          Json::Object{
              {"peft_type", "LORA"},
              {"task_type", "CAUSAL_LM"},
              {"base_model_name_or_path", base_model},
              {"r", rank},
              {"lora_alpha", std::trunc(alpha) == alpha ? Json(std::llround(alpha)) : Json(alpha)},
              {"lora_dropout", 0.0},
              {"target_modules", Json::array_of(target_modules)},
              {"bias", "none"},
              {"fan_in_fan_out", conv1d},
              {"inference_mode", true}},
          "the new adapter") {}

bool AdapterConfig::targets_module(const std::string& module) const {
  return lists_module(field("target_modules"), module) &&
         !lists_module(field("exclude_modules"), module) &&
         is_in_layers(field("layers_to_transform"), module);
}

JsonField AdapterConfig::module_setting(const char* default_key, const char* patterns_key,
                                        const std::string& module) const {
  if (field(patterns_key).given()) {
    for (const auto& [pattern, value] : field(patterns_key).members()) {
      if (matches_fully("(.*\\.)?(" + pattern + ")", value, module)) return value;
    }
  }
  return field(default_key);
}

int64_t AdapterConfig::rank(const std::string& module) const {
  return module_setting("r", "rank_pattern", module).integer_or(8, 1, limits::kLoraRank);
}

float AdapterConfig::scale(const std::string& module) const {
  const auto size = static_cast<double>(rank(module));
  return static_cast<float>(module_setting("lora_alpha", "alpha_pattern", module).number_or(8) /
                            (field("use_rslora").boolean_or(false) ? std::sqrt(size) : size));
}

Json::Object AdapterBaseModel::metadata() const {
  const Json record = Json::Object{{"digest", digest},
                                   {"quantize", quantize},
                                   {"quantize_head", quantize_head},
                                   {"group_size", Json::or_null(group_size)},
                                   {"end_tokens", Json::array_of(end_tokens)}};
  return {{kBaseKey, record.dump()}};
}

std::string AdapterBaseModel::flags() const {
  std::vector<std::string> words;
  if (!quantize.empty()) words.push_back("--quantize " + printable(quantize));
  if (!quantize_head.empty()) words.push_back("--quantize-head " + printable(quantize_head));
  if (group_size) words.push_back(fmt::format("--group-size {}", *group_size));
  return join(words, " ");
}

AdapterFiles AdapterFiles::open(std::shared_ptr<hub::Source> source, int shard) {
  const fs::path config = fetch_required(*source, AdapterConfig::kFile, limits::kConfigBytes);
  AdapterFiles files{{Json::read(config, limits::kConfigBytes), printable(config.string())}};
  files.file =
      std::make_shared<File>(File::open_to_read(fetch_required(*source, kWeightsFile, UINT64_MAX)));
  for (TensorInfo& tensor : read_safetensors_header(*files.file)) {
    std::string name = without_ddp_prefix(without_wrappers(tensor.name));
    if (name.starts_with(kPrefix)) name.erase(0, kPrefix.size());
    tensor.shard = shard;
    if (files.tensors.emplace(name, tensor).second) continue;
    fail("{}: two tensors stand for {}", printable(files.file->path().string()), quote(name));
  }
  files.source = std::move(source);
  files.base = read_base_model(*files.file, files.tensors);
  return files;
}

}  // namespace shardfit
