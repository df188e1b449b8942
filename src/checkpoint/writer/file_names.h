// Distinguishes a model's or an adapter's files from the user's other files in the same folder.
#pragma once

#include <array>
#include <string_view>

namespace shardfit {

constexpr const char* kModelConfigFile = "config.json";
constexpr const char* kGenerationConfigFile = "generation_config.json";
constexpr const char* kSingleShardFile = "model.safetensors";
constexpr const char* kShardIndexFile = "model.safetensors.index.json";
constexpr const char* kRecipeFile = "recipe.yaml";
constexpr const char* kTemplatesFolder = "additional_chat_templates";
/// A recipe whose last stage trains an adapter writes the adapter to this subfolder of the model.
constexpr const char* kAdapterFolder = "adapter";

/// The standard names of tokenizer files and chat templates.
constexpr auto kTokenizerFiles = std::to_array<std::string_view>(
    {"tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json",
     "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "tekken.json", "spiece.model",
     "sentencepiece.bpe.model", "tiktoken.model", "chat_template.jinja", "chat_template.json"});
constexpr auto kSettingsFiles =
    std::to_array<std::string_view>({kGenerationConfigFile, "preprocessor_config.json",
                                     "processor_config.json", "video_preprocessor_config.json"});

/// Whether loaders would read the file as the weights of a model or an adapter.
bool is_weight_file(std::string_view name);
/// Whether loaders read the file as any part of a model or an adapter, other than Python code.
bool is_model_file(std::string_view name);
/// Whether the name follows transformers' convention for remote code, such as `modeling_*.py`.
bool is_model_code(std::string_view name);
/// Whether the file is a model card or a licence.
bool is_model_document(std::string_view name);
/// Whether the file is code, a document or a vocabulary. Such files are copied with a model
/// although their names are not fixed.
bool is_side_file(std::string_view name);
/// Whether shardfit may have written the file as part of an output model or adapter. Every Python
/// file counts, because the model's remote code may import any of them.
bool is_result_file(std::string_view name);

}  // namespace shardfit
