#include "model/families/family.h"

#include <cmath>

#include "base/error.h"
#include "base/limits.h"

namespace shardfit::family {
namespace {

// Only training uses the id, so no value is rejected. PyTorch counts a negative id from the end.
int64_t read_pad_token_id(const JsonField& field, int64_t fallback, int64_t vocabulary) {
  if (!field.is<int64_t>()) return field.present() ? -1 : fallback;
  const int64_t id = field.integer(INT64_MIN, INT64_MAX);
  return id < 0 ? id + vocabulary : id;
}

}  // namespace

// A null is an error, as it is in transformers.
int64_t read_count(const JsonField& field, int64_t fallback, int64_t maximum) {
  return field.present() ? field.integer(1, maximum) : fallback;
}

int64_t read_kv_heads(const JsonField& field, int64_t fallback, int64_t query_heads) {
  const bool derived = field.present() || fallback == 0;
  const int64_t kv_heads = field.integer_or(derived ? query_heads : fallback, 1, limits::kHeads);
  if (query_heads % kv_heads != 0) {
    field.reject(
        fmt::format("is {}, which does not divide the {} attention heads", kv_heads, query_heads));
  }
  return kv_heads;
}

int64_t read_head_dim(const JsonField& field, int64_t fallback, int64_t maximum) {
  const int64_t length = field.integer_or(fallback, 2, maximum);
  if (length % 2 != 0) field.reject(fmt::format("is {}, but must be even", length));
  return length;
}

std::vector<JsonField> read_layer_types(const JsonField& json, const ModelConfig& config) {
  const JsonField listed = json["layer_types"];
  if (!listed.given()) return {};
  std::vector<JsonField> types = listed.items();
  if (types.size() != config.layers.size()) {
    listed.reject(fmt::format("has {} entries for {} layers", types.size(), config.layers.size()));
  }
  return types;
}

void add_mlp_tp_rules(const std::string& module, ModelConfig& config) {
  const std::string prefix = "layers.*." + module;
  config.builtin_tp_plan.insert(config.builtin_tp_plan.end(), {{prefix + ".gate_proj", "colwise"},
                                                               {prefix + ".up_proj", "colwise"},
                                                               {prefix + ".down_proj", "rowwise"}});
}

ModelConfig read_decoder(const JsonField& json, const Defaults& defaults, const Keys& keys) {
  if (!json["is_causal"].boolean_or(true)) json["is_causal"].reject("must be true");
  require_false(json["rope_interleaved"]);
  if (const JsonField own = json["per_layer_config"];
      !keys.reads_per_layer_config && own.given() && !own.members().empty()) {
    own.reject("gives layers settings of their own, which is not supported");
  }

  ModelConfig config;
  config.builtin_tp_plan = {{"layers.*.self_attn.q_proj", "colwise"},
                            {"layers.*.self_attn.k_proj", "colwise"},
                            {"layers.*.self_attn.v_proj", "colwise"},
                            {"layers.*.self_attn.o_proj", "rowwise"}};
  add_mlp_tp_rules("mlp", config);
  config.vocabulary = read_count(json["vocab_size"], defaults.vocabulary, limits::kVocabulary);
  config.hidden = read_width(json[keys.hidden], defaults.hidden);
  LayerConfig layer;
  layer.ffn = defaults.ffn != 0 ? read_width(json[keys.ffn], defaults.ffn)
                                : json[keys.ffn].integer_or(4 * config.hidden, 1, limits::kWidth);
  layer.query_heads = read_count(json[keys.heads], defaults.heads, limits::kHeads);
  layer.kv_heads = layer.query_heads;
  layer.head_dim = defaults.head_dim != 0 ? defaults.head_dim : config.hidden / layer.query_heads;
  if (keys.supports_gqa) {
    layer.kv_heads =
        read_kv_heads(json["num_key_value_heads"], defaults.kv_heads, layer.query_heads);
    layer.head_dim = json["head_dim"].integer_or(layer.head_dim, 2, cpu::kMaxHeadDim);
  } else if (config.hidden % layer.query_heads != 0) {
    json[keys.heads].reject(
        fmt::format("must divide '{}', which is {}", keys.hidden, config.hidden));
  }
  if (layer.head_dim < 2 || layer.head_dim > cpu::kMaxHeadDim || layer.head_dim % 2 != 0) {
    json[keys.supports_gqa ? "head_dim" : keys.heads].reject(fmt::format(
        "gives a head dimension of {}, which must be even and from 2 to the limit of {}",
        layer.head_dim, cpu::kMaxHeadDim));
  }
  layer.attention_scale = 1 / std::sqrt(static_cast<float>(layer.head_dim));
  config.layers.assign(read_count(json[keys.layers], defaults.layers, limits::kLayers), layer);

  const double epsilon = json[keys.epsilon].number_or(defaults.epsilon);
  if (epsilon < 0 || epsilon > 1) json[keys.epsilon].reject("must be from 0 to 1");
  config.norm.epsilon = static_cast<float>(epsilon);
  config.tied = json["tie_word_embeddings"].boolean_or(defaults.tied);
  config.pad_token_id =
      read_pad_token_id(json["pad_token_id"], defaults.pad_token_id, config.vocabulary);
  config.context_limit =
      json[keys.max_positions].integer_or(defaults.max_positions, 1, limits::kContext);
  return config;
}

int64_t read_width(const JsonField& field, int64_t fallback) {
  return read_count(field, fallback, limits::kWidth);
}

float read_positive(const JsonField& field, float fallback) {
  if (!field.present()) return fallback;
  const double value = field.positive_number();
  if (value < 1e-9 || value > 1e9) field.reject("must be from 1e-9 to 1e9");
  return static_cast<float>(value);
}

Epilogue read_gate(const JsonField& activation, const char* fallback) {
  const std::string name = activation.string_or(fallback);
  if (name == "silu" || name == "swish") return Epilogue::silu_gate;
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") return Epilogue::gelu_gate;
  activation.reject(fmt::format(
      "is {}, but only 'silu', 'gelu_pytorch_tanh' and 'gelu_new' are supported", quote(name)));
}

void require_silu(const JsonField& activation) {
  const std::string name = activation.string_or("silu");
  if (name == "silu" || name == "swish") return;
  activation.reject(fmt::format("is {}, but experts support only 'silu'", quote(name)));
}

void require_false(const JsonField& field) {
  if (field.boolean_or(false)) field.reject("must be false");
}

void read_attention_bias(const JsonField& json, bool fallback, ModelConfig& config) {
  const bool bias = json["attention_bias"].boolean_or(fallback);
  for (LayerConfig& layer : config.layers) layer.qkv_bias = layer.output_bias = bias;
}

void add_rotary(const RotarySettings& settings, ModelConfig& config) {
  config.rotaries.emplace_back(settings, config.layers.front().head_dim, config.context_limit);
}

void read_experts(const JsonField& json, int64_t default_experts, int64_t default_top_k,
                  ModelConfig& config, int64_t min_experts, const ExpertKeys& keys) {
  const JsonField alias = json[keys.alias];
  const int64_t aliased = alias.integer_or(default_experts, min_experts, limits::kExperts);
  const int64_t experts = json[keys.count].integer_or(aliased, min_experts, limits::kExperts);
  if (alias.given() && aliased != experts)
    alias.reject(fmt::format("contradicts '{}'", keys.count));
  const JsonField top_k = json[keys.top_k];
  config.routing.top_k = read_count(top_k, default_top_k, limits::kExperts);
  if (experts > 0 && config.routing.top_k > experts) {
    top_k.reject(
        fmt::format("is {}, but there are only {} experts", config.routing.top_k, experts));
  }
  for (LayerConfig& layer : config.layers) layer.experts = experts;
  config.builtin_tp_plan.insert(config.builtin_tp_plan.end(),
                                {{"layers.*.mlp.experts.gate_up_proj", "packed_colwise"},
                                 {"layers.*.mlp.experts.down_proj", "rowwise"}});
}

int64_t read_window(const JsonField& json, int64_t fallback) {
  const JsonField window = json["sliding_window"];
  return window.integer_or(window.present() ? 0 : fallback, 1, INT32_MAX);
}

void assign_uniform_window(const JsonField& json, int64_t window, ModelConfig& config) {
  assign_windows(json, window, {}, config);
  for (const LayerConfig& layer : config.layers) {
    if (layer.window == window) continue;
    json["layer_types"].reject("must not differ from 'sliding_window', which is for all layers");
  }
}

void assign_windows(const JsonField& json, int64_t window, WindowPattern pattern,
                    ModelConfig& config) {
  const std::vector<JsonField> types = read_layer_types(json, config);
  if (types.empty()) {
    for (int64_t i = pattern.first; i < std::ssize(config.layers); ++i) {
      if (pattern.period == 0 || (i + 1) % pattern.period != 0) config.layers[i].window = window;
    }
    return;
  }
  for (size_t i = 0; i < types.size(); ++i) {
    if (types[i].string() == "full_attention") continue;
    if (types[i].string() != "sliding_attention") {
      types[i].reject(fmt::format("is {}, which is not supported", quote(types[i].string())));
    }
    if (window == 0) types[i].reject("is 'sliding_attention', but no sliding window is in use");
    config.layers[i].window = window;
  }
}

}  // namespace shardfit::family
