// Tells the files of a model or an adapter from whatever else a user keeps in its folder.
#pragma once

#include <span>
#include <string_view>

namespace shardfit {

constexpr const char* kModelConfigFile = "config.json";
constexpr const char* kGenerationConfigFile = "generation_config.json";
constexpr const char* kRecipeFile = "recipe.yaml";
constexpr const char* kTemplatesFolder = "additional_chat_templates";
/// A recipe that ends in training an adapter puts it in this folder of its model.
constexpr const char* kAdapterFolder = "adapter";

/// The usual names of tokenizers' files and chat templates.
std::span<const std::string_view> tokenizer_file_names();
/// The usual names of generation and processor configs.
std::span<const std::string_view> settings_file_names();

/// Whether loaders would take the file for the weights of the model or adapter in its folder.
bool is_weight_file(std::string_view name);
/// Whether loaders read the file as any part of that model or adapter, apart from its code.
bool is_model_file(std::string_view name);
/// Whether the name is one that transformers' remote code goes by.
bool is_model_code(std::string_view name);
/// Whether the file is a model card or a licence.
bool is_model_document(std::string_view name);
/// Whether the file is copied along with a model, though it has none of the usual names.
bool is_side_file(std::string_view name);
/// Whether a job may have written the file. Any Python module may be one that the model imports.
bool is_result_file(std::string_view name);

}  // namespace shardfit
