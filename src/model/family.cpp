#include "model/family.h"

#include "base/error.h"
#include "base/limits.h"
#include "encoding/cpu_workspace.h"

namespace shardfit::family {
namespace {

// Far above any model, and low enough that no size in bytes overflows.
constexpr int64_t kWidest = int64_t{1} << 20;
constexpr int64_t kMostHeads = 4096;

int64_t read_head_dim(const JsonField& config, int64_t fallback) {
  const JsonField given = config["head_dim"];
  const int64_t head_dim = given.integer_or(fallback, 2, cpu::kLargestHeadDim);
  if (head_dim < 2 || head_dim > cpu::kLargestHeadDim || head_dim % 2 != 0) {
    given.reject(fmt::format("comes to {}; it must be even, from 2 to the limit of {}", head_dim,
                             cpu::kLargestHeadDim));
  }
  return head_dim;
}

}  // namespace

Spec read_decoder(const JsonField& config, const Defaults& defaults) {
  const JsonField activation = config["hidden_act"];
  if (const std::string name = activation.string_or("silu"); name != "silu" && name != "swish") {
    activation.reject(fmt::format("is {}, but only 'silu' is supported", quote(name)));
  }
  if (!config["is_causal"].boolean_or(true)) config["is_causal"].reject("must be true");
  if (config["rope_interleaved"].boolean_or(false))
    config["rope_interleaved"].reject("must be false");

  LayerSpec layer;
  layer.ffn = config["intermediate_size"].integer(1, kWidest);
  layer.query_heads = config["num_attention_heads"].integer(1, kMostHeads);
  const JsonField kv_heads = config["num_key_value_heads"];
  const bool derived = kv_heads.present() || defaults.kv_heads == 0;
  layer.kv_heads =
      kv_heads.integer_or(derived ? layer.query_heads : defaults.kv_heads, 1, kMostHeads);
  if (layer.query_heads % layer.kv_heads != 0) {
    kv_heads.reject(fmt::format("is {}, which does not divide the {} attention heads",
                                layer.kv_heads, layer.query_heads));
  }

  Spec spec;
  spec.layers.assign(config["num_hidden_layers"].integer(1, limits::kLayers), layer);
  spec.vocabulary = config["vocab_size"].integer(1, limits::kVocabulary);
  spec.hidden = config["hidden_size"].integer(1, kWidest);
  spec.head_dim = read_head_dim(
      config, defaults.head_dim != 0 ? defaults.head_dim : spec.hidden / layer.query_heads);
  const double epsilon = config["rms_norm_eps"].number_or(1e-6);
  if (epsilon < 0 || epsilon > 1) config["rms_norm_eps"].reject("must be from 0 to 1");
  spec.norm_epsilon = static_cast<float>(epsilon);
  spec.tied = config["tie_word_embeddings"].boolean_or(false);
  spec.rotary = Rotary(
      config, spec.head_dim,
      config["max_position_embeddings"].integer_or(defaults.max_positions, 1, limits::kContext));
  return spec;
}

int64_t read_window(const JsonField& config) {
  const JsonField window = config["sliding_window"];
  return window.integer_or(window.present() ? 0 : 4096, 1, INT32_MAX);
}

void assign_windows(const JsonField& config, int64_t window, int64_t first_layer, Spec& spec) {
  const JsonField listed = config["layer_types"];
  if (!listed.given()) {
    for (size_t i = first_layer; i < spec.layers.size(); ++i) spec.layers[i].window = window;
    return;
  }
  const std::vector<JsonField> types = listed.items();
  if (types.size() != spec.layers.size()) {
    listed.reject(fmt::format("has {} entries for {} layers", types.size(), spec.layers.size()));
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
