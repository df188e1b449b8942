#include "checkpoint/writer/file_names.h"

#include <algorithm>

#include "base/strings.h"
#include "checkpoint/formats/adapter_files.h"
#include "checkpoint/tensor_roles.h"

namespace shardfit {
namespace {

bool is_vocabulary_file(std::string_view name) {
  return name.ends_with(".tiktoken") || name.starts_with("tokenizer.model.v");
}

}  // namespace

bool is_weight_file(std::string_view name) {
  const bool is_shard = name.starts_with("model-") && name.ends_with(".safetensors") &&
                        name.find("-of-") != std::string_view::npos;
  const bool is_pickle = name.starts_with("pytorch_model") &&
                         (name.ends_with(".bin") || name.ends_with(".bin.index.json"));
  return is_shard || is_pickle ||
         is_one_of(name, {kSingleShardFile, kShardIndexFile, AdapterFiles::kWeightsFile,
                          "adapter_model.bin"});
}

bool is_model_file(std::string_view name) {
  const bool is_template = name.starts_with(kTemplatesFolder) && name.ends_with(".jinja");
  return is_weight_file(name) || is_template || is_vocabulary_file(name) ||
         is_one_of(name, {kModelConfigFile, AdapterConfig::kFile, "quantize_config.json",
                          "quant_config.json", "hf_quant_config.json"}) ||
         std::ranges::count(kTokenizerFiles, name) > 0 ||
         std::ranges::count(kSettingsFiles, name) > 0;
}

bool is_model_code(std::string_view name) {
  constexpr auto kPrefixes =
      std::to_array<std::string_view>({"modeling_", "configuration_", "tokenization_",
                                       "processing_", "image_processing_", "video_processing_"});
  return name.ends_with(".py") && std::ranges::any_of(kPrefixes, [&](std::string_view prefix) {
           return name.starts_with(prefix);
         });
}

bool is_model_document(std::string_view name) {
  if (name.ends_with(".md") || name.ends_with(".txt")) name = name.substr(0, name.rfind('.'));
  return is_one_of(ascii_lower(name), {"readme", "license", "licence", "license-code",
                                       "license-model", "notice", "use_policy", "usage_policy"});
}

bool is_side_file(std::string_view name) {
  return is_model_code(name) || is_model_document(name) || is_vocabulary_file(name);
}

bool is_result_file(std::string_view name) {
  return is_model_file(name) || is_side_file(name) || name.ends_with(".py") ||
         name == kRecipeFile || name == kTemplatesFolder || name == kAdapterFolder;
}

}  // namespace shardfit
