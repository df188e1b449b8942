#include "model/family.h"

#include <cmath>

#include "base/error.h"
#include "base/limits.h"
#include "quant/cpu_workspace.h"

namespace shardfit::family {
namespace {

// These limits are far above any real model, and low enough that no size in bytes overflows.
constexpr int64_t kWidest = int64_t{1} << 20;
constexpr int64_t kMostHeads = 4096;
constexpr int64_t kMostExperts = 4096;

// Only training uses the id, so no value is rejected. PyTorch counts a negative id from the end.
int64_t read_padding(const JsonField& field, int64_t fallback, int64_t vocabulary) {
  if (!field.is<int64_t>()) return field.present() ? -1 : fallback;
  const int64_t id = field.integer(INT64_MIN, INT64_MAX);
  return id < 0 ? id + vocabulary : id;
}

}  // namespace

// A null is an error, as it is in transformers.
int64_t read_count(const JsonField& field, int64_t fallback, int64_t highest) {
  return field.present() ? field.integer(1, highest) : fallback;
}

int64_t read_kv_heads(const JsonField& field, int64_t fallback, int64_t query_heads) {
  const bool derived = field.present() || fallback == 0;
  const int64_t kv_heads = field.integer_or(derived ? query_heads : fallback, 1, kMostHeads);
  if (query_heads % kv_heads != 0) {
    field.reject(
        fmt::format("is {}, which does not divide the {} attention heads", kv_heads, query_heads));
  }
  return kv_heads;
}

int64_t read_head_dim(const JsonField& field, int64_t fallback, int64_t highest) {
  const int64_t length = field.integer_or(fallback, 2, highest);
  if (length % 2 != 0) field.reject(fmt::format("is {}, but must be even", length));
  return length;
}

std::vector<JsonField> read_layer_types(const JsonField& config, const Spec& spec) {
  const JsonField listed = config["layer_types"];
  if (!listed.given()) return {};
  std::vector<JsonField> types = listed.items();
  if (types.size() != spec.layers.size()) {
    listed.reject(fmt::format("has {} entries for {} layers", types.size(), spec.layers.size()));
  }
  return types;
}

void add_mlp_rules(const std::string& module, Spec& spec) {
  const std::string prefix = "layers.*." + module;
  spec.builtin_tp_plan.insert(spec.builtin_tp_plan.end(), {{prefix + ".gate_proj", "colwise"},
                                                           {prefix + ".up_proj", "colwise"},
                                                           {prefix + ".down_proj", "rowwise"}});
}

Spec read_decoder(const JsonField& config, const Defaults& defaults, const Keys& keys) {
  if (!config["is_causal"].boolean_or(true)) config["is_causal"].reject("must be true");
  require_false(config["rope_interleaved"]);
  if (const JsonField own = config["per_layer_config"];
      !keys.layers_differ && own.given() && !own.members().empty()) {
    own.reject("gives layers settings of their own, which is not supported");
  }

  Spec spec;
  spec.builtin_tp_plan = {{"layers.*.self_attn.q_proj", "colwise"},
                          {"layers.*.self_attn.k_proj", "colwise"},
                          {"layers.*.self_attn.v_proj", "colwise"},
                          {"layers.*.self_attn.o_proj", "rowwise"}};
  add_mlp_rules("mlp", spec);
  spec.vocabulary = read_count(config["vocab_size"], defaults.vocabulary, limits::kVocabulary);
  spec.hidden = read_width(config[keys.hidden], defaults.hidden);
  LayerSpec layer;
  layer.ffn = defaults.ffn != 0 ? read_width(config[keys.ffn], defaults.ffn)
                                : config[keys.ffn].integer_or(4 * spec.hidden, 1, kWidest);
  layer.query_heads = read_count(config[keys.heads], defaults.heads, kMostHeads);
  layer.kv_heads = layer.query_heads;
  layer.head_dim = defaults.head_dim != 0 ? defaults.head_dim : spec.hidden / layer.query_heads;
  if (keys.groups_heads) {
    layer.kv_heads =
        read_kv_heads(config["num_key_value_heads"], defaults.kv_heads, layer.query_heads);
    layer.head_dim = config["head_dim"].integer_or(layer.head_dim, 2, cpu::kMaxHeadDim);
  }
  if (!keys.groups_heads && spec.hidden % layer.query_heads != 0) {
    config[keys.heads].reject(
        fmt::format("must divide '{}', which is {}", keys.hidden, spec.hidden));
  }
  if (layer.head_dim < 2 || layer.head_dim > cpu::kMaxHeadDim || layer.head_dim % 2 != 0) {
    config[keys.groups_heads ? "head_dim" : keys.heads].reject(
        fmt::format("comes to heads of {} values; that must be even, from 2 to the limit of {}",
                    layer.head_dim, cpu::kMaxHeadDim));
  }
  layer.attention_scale = 1 / std::sqrt(static_cast<float>(layer.head_dim));
  spec.layers.assign(read_count(config[keys.layers], defaults.layers, limits::kLayers), layer);

  const double epsilon = config[keys.epsilon].number_or(defaults.epsilon);
  if (epsilon < 0 || epsilon > 1) config[keys.epsilon].reject("must be from 0 to 1");
  spec.norm.epsilon = static_cast<float>(epsilon);
  spec.tied = config["tie_word_embeddings"].boolean_or(defaults.tied);
  spec.padding = read_padding(config["pad_token_id"], defaults.padding, spec.vocabulary);
  spec.context_limit =
      config[keys.max_positions].integer_or(defaults.max_positions, 1, limits::kContext);
  return spec;
}

int64_t read_width(const JsonField& field, int64_t fallback) {
  return read_count(field, fallback, kWidest);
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

void read_attention_bias(const JsonField& config, bool fallback, Spec& spec) {
  const bool bias = config["attention_bias"].boolean_or(fallback);
  for (LayerSpec& layer : spec.layers) layer.qkv_bias = layer.output_bias = bias;
}

void add_rotary(const RotarySettings& settings, Spec& spec) {
  spec.rotaries.emplace_back(settings, spec.layers.front().head_dim, spec.context_limit);
}

void read_experts(const JsonField& config, int64_t default_experts, int64_t default_chosen,
                  Spec& spec, int64_t fewest, const ExpertKeys& keys) {
  const JsonField alias = config[keys.alias];
  const int64_t aliased = alias.integer_or(default_experts, fewest, kMostExperts);
  const int64_t experts = config[keys.count].integer_or(aliased, fewest, kMostExperts);
  if (alias.given() && aliased != experts)
    alias.reject(fmt::format("contradicts '{}'", keys.count));
  const JsonField chosen = config[keys.chosen];
  spec.routing.top_k = read_count(chosen, default_chosen, kMostExperts);
  if (experts > 0 && spec.routing.top_k > experts) {
    chosen.reject(fmt::format("is {}, but there are only {} experts", spec.routing.top_k, experts));
  }
  for (LayerSpec& layer : spec.layers) layer.experts = experts;
  spec.builtin_tp_plan.insert(spec.builtin_tp_plan.end(),
                              {{"layers.*.mlp.experts.gate_up_proj", "packed_colwise"},
                               {"layers.*.mlp.experts.down_proj", "rowwise"}});
}

int64_t read_window(const JsonField& config, int64_t fallback) {
  const JsonField window = config["sliding_window"];
  return window.integer_or(window.present() ? 0 : fallback, 1, INT32_MAX);
}

void assign_one_window(const JsonField& config, int64_t window, Spec& spec) {
  assign_windows(config, window, {}, spec);
  for (const LayerSpec& layer : spec.layers) {
    if (layer.window == window) continue;
    config["layer_types"].reject("must not differ from 'sliding_window', which is for all layers");
  }
}

void assign_windows(const JsonField& config, int64_t window, WindowPattern pattern, Spec& spec) {
  const std::vector<JsonField> types = read_layer_types(config, spec);
  if (types.empty()) {
    for (int64_t i = pattern.first; i < std::ssize(spec.layers); ++i) {
      if (pattern.period == 0 || (i + 1) % pattern.period != 0) spec.layers[i].window = window;
    }
    return;
  }
  for (size_t i = 0; i < types.size(); ++i) {
    if (types[i].string() == "full_attention") continue;
    if (types[i].string() != "sliding_attention") {
      types[i].reject(fmt::format("is {}, which is not supported", quote(types[i].string())));
    }
    if (window == 0) types[i].reject("is 'sliding_attention', but no sliding window is in use");
    spec.layers[i].window = window;
  }
}

}  // namespace shardfit::family
