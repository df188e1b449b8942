#include "model/families/model_config.h"

#include <map>

#include "base/error.h"
#include "base/strings.h"
#include "model/families/family.h"

namespace shardfit {
namespace {

/// A multimodal model that passes text to its language model unchanged. PaliGemma does not qualify,
/// because its prompt attention is bidirectional. Mllama does not either, because it has
/// cross-attention layers.
struct MultimodalWrapper {
  std::string family;  ///< Used if `text_config` names no family.
  /// The default of `tie_word_embeddings`. If false, the wrapper is still tied if its text model
  /// is.
  bool tied = false;
  std::vector<std::string> towers = {"vision_tower", "multi_modal_projector"};
  /// Whether the wrapper's own LM head applies the text model's soft cap.
  bool caps_logits = false;
};

const auto& families() {
  static const std::map<std::string, ModelConfig (*)(const JsonField&)> kFamilies = {
      {"deepseek_v3", family::deepseek_v3},
      {"gemma2", family::gemma2},
      {"gemma3_text", family::gemma3_text},
      {"gemma4_text", family::gemma4_text},
      {"gemma4_unified_text", family::gemma4_unified_text},
      {"gpt2", family::gpt2},
      {"gpt_neox", family::gpt_neox},
      {"gpt_oss", family::gpt_oss},
      {"kimi_k2", family::deepseek_v3},
      {"llama", family::llama},
      {"mistral", family::mistral},
      {"mixtral", family::mixtral},
      {"phi3", family::phi3},
      {"qwen2", family::qwen2},
      {"qwen3", family::qwen3},
      {"qwen3_5_moe_text", family::qwen3_5_moe_text},
      {"qwen3_5_text", family::qwen3_5_text},
      {"qwen3_moe", family::qwen3_moe},
      {"qwen3_next", family::qwen3_next},
  };
  return kFamilies;
}

const auto& wrappers() {
  static const std::vector<std::string> kWithNewline = {"vision_tower", "multi_modal_projector",
                                                        "image_newline"};
  static const std::map<std::string, MultimodalWrapper> kWrappers = {
      {"gemma3", {"gemma3_text", true}},
      {"gemma4",
       {"gemma4_text", true, {"vision_tower", "audio_tower", "embed_vision", "embed_audio"}, true}},
      {"gemma4_unified",
       {"gemma4_unified_text", true, {"vision_embedder", "embed_vision", "embed_audio"}, true}},
      {"internvl", {"qwen2", true}},
      {"llava", {"llama"}},
      {"llava_next", {"llama", false, kWithNewline}},
      {"llava_onevision", {"qwen2", false, kWithNewline}},
      {"mistral3", {"mistral", true}},
      {"qwen3_5", {"qwen3_5_text", false, {"visual"}}},
      {"qwen3_5_moe", {"qwen3_5_moe_text", false, {"visual"}}},
      {"vipllava", {"llama"}},
  };
  return kWrappers;
}

template <typename Map>
std::string keys_of(const Map& map) {
  std::vector<std::string> names;
  names.reserve(map.size());
  for (const auto& entry : map) names.push_back(entry.first);
  return join(names, ", ");
}

ModelConfig read_family(const JsonField& json, const std::string& name) {
  const auto found = families().find(name);
  if (found == families().end()) {
    json["model_type"].reject(
        fmt::format("is {}, which is not a supported family ({}) or multimodal wrapper ({})",
                    quote(name), keys_of(families()), keys_of(wrappers())));
  }
  ModelConfig config = found->second(json);
  config.family = name;
  if (const JsonField plan = json["base_model_tp_plan"]; plan.given()) {
    config.config_tp_plan = plan.json();
  }
  if (!config.rotaries.empty()) {
    config.context_limit =
        std::ranges::min(config.rotaries, {}, &Rotary::context_limit).context_limit();
  }
  return config;
}

ModelConfig read_wrapped(const JsonField& json, const MultimodalWrapper& wrapper) {
  const JsonField text = json["text_config"];
  if (!text.is<Json::Object>()) text.reject("must be an object that describes the text model");
  ModelConfig config = read_family(text, text["model_type"].string_or(wrapper.family));
  // transformers turns a `mistral` with `layer_types` into a `ministral` only outside a wrapper.
  if (config.family == "mistral")
    family::assign_uniform_window(text, family::read_window(text), config);
  if (const JsonField scale = text["logits_scaling"]; scale.number_or(1) != 1) {
    scale.reject("must be 1");
  }
  config.tied =
      json["tie_word_embeddings"].boolean_or(wrapper.tied) || (!wrapper.tied && config.tied);
  if (!wrapper.caps_logits) config.logit_cap = 0;
  config.names.base_model = "model.language_model";
  config.towers = wrapper.towers;
  return config;
}

}  // namespace

bool is_runnable(const JsonField& json) {
  const std::string type = json["model_type"].string_or("");
  const auto wrapper = wrappers().find(type);
  if (wrapper == wrappers().end()) return families().contains(type);
  return families().contains(json["text_config"]["model_type"].string_or(wrapper->second.family));
}

ModelConfig read_model_config(const JsonField& json) {
  const std::string type = json["model_type"].string();
  const auto wrapper = wrappers().find(type);
  ModelConfig config =
      wrapper == wrappers().end() ? read_family(json, type) : read_wrapped(json, wrapper->second);
  config.quantization = read_quantization_config(json);
  return config;
}

}  // namespace shardfit
