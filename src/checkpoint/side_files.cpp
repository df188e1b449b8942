#include "checkpoint/side_files.h"

#include <algorithm>
#include <array>

#include "base/limits.h"
#include "base/strings.h"

namespace shardfit {
namespace {

constexpr std::string_view kTemplates = "additional_chat_templates";
constexpr auto kUsualFiles = std::to_array<std::string_view>(
    {"generation_config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model",
     "special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt",
     "tekken.json", "spiece.model", "chat_template.jinja", "chat_template.json",
     "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"});

/// Or describes weights, and so would be untrue of the new ones.
bool holds_weights(std::string_view name) {
  constexpr auto kEndings = std::to_array<std::string_view>(
      {".safetensors", ".index.json", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack",
       ".onnx", ".onnx_data", ".ot", ".tflite", "adapter_config.json", "quantize_config.json",
       "training_state.json"});
  return std::ranges::any_of(kEndings, [&](std::string_view end) { return name.ends_with(end); });
}

void fetch_usual_files(const AnyModel& model) {
  std::vector<std::string> names(kUsualFiles.begin(), kUsualFiles.end());
  names.emplace_back("LICENSE");
  if (const JsonField classes = model.config()["auto_map"]; classes.is<Json::Object>()) {
    for (const auto& [key, value] : classes.members()) {
      // "module.Class", or "repository--module.Class" for code that lies elsewhere.
      if (!value.is<std::string>() || value.string().find("--") != std::string::npos) continue;
      names.push_back(std::string(parent_of(value.string())) + ".py");
    }
  }
  for (const std::string& name : names) model.source().fetch(name, limits::kTokenizerBytes);
}

}  // namespace

bool is_weight_file(std::string_view name) {
  const bool is_shard = name.starts_with("model-") && name.ends_with(".safetensors") &&
                        name.find("-of-") != std::string_view::npos;
  const bool is_pickle = name.starts_with("pytorch_model") &&
                         (name.ends_with(".bin") || name.ends_with(".bin.index.json"));
  return is_shard || is_pickle || name == "model.safetensors" ||
         name == "model.safetensors.index.json";
}

bool is_model_file(std::string_view name) {
  return is_weight_file(name) || name == "config.json" || name == kTemplates ||
         std::ranges::count(kUsualFiles, name) > 0;
}

bool is_model_code(std::string_view name) {
  return name.ends_with(".py") &&
         (name.starts_with("modeling_") || name.starts_with("configuration_") ||
          name.starts_with("tokenization_"));
}

void copy_side_files(const AnyModel& model, const OutputFolder& output) {
  if (model.source().commit()) fetch_usual_files(model);
  const fs::path& folder = model.source().folder();
  for (const fs::path& inside : {fs::path(), fs::path(kTemplates)}) {
    if (!fs::is_directory(folder / inside)) continue;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder / inside)) {
      const std::string name = entry.path().filename();
      if (name.starts_with('.') || name == "config.json" || name == kRecipeFile ||
          holds_weights(name))
        continue;
      if (entry.is_regular_file()) {
        output.copy(entry.path(), inside / name);
      } else if (is_model_file(name) && name != kTemplates) {
        model.source().size(name);  // Refuses a broken link.
      }
    }
  }
}

}  // namespace shardfit
