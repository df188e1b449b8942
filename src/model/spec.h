#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/json.h"
#include "checkpoint/quantization_config.h"
#include "encoding/operands.h"
#include "model/rotary.h"

namespace shardfit {

struct LayerSpec {
  int64_t query_heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;  ///< In latent attention, the part of a key that is rotated.
  int64_t ffn = 0;       ///< Of each expert, if it has them.
  int64_t experts = 0;
  int64_t dense_ffn = 0;          ///< Of an MLP beside the experts, if there is one.
  int64_t window = 0;             ///< How many tokens attention sees, itself included; 0 for all.
  std::optional<int> rotary = 0;  ///< Of the spec's.
  float attention_scale = 0;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;  ///< On the router and the experts too.
  bool qk_norm = false;   ///< A norm over each head of the queries and the keys.
  bool sinks = false;
  bool is_delta_net = false;     ///< In place of attention.
  bool values_are_keys = false;  ///< As they are before their norm.
  std::optional<int> kv_source;  ///< An earlier layer, whose keys and values it attends to.
};

/// Attention whose keys and values are all expanded from one short vector for each token.
struct LatentSpec {
  int64_t query_rank = 0;  ///< 0 if the queries come straight from the hidden state.
  int64_t rank = 0;
  int64_t unrotated = 0;  ///< A key is these, then the rotated values that all heads share.
  int64_t value_dim = 0;
  bool interleaved = false;  ///< Neighbouring values rotate together.
};

struct DeltaNetSpec {
  DeltaHeads heads;
  int64_t taps = 0;
  bool grouped = false;  ///< It has only two projections, whose outputs come key head by key head.
};

/// How the MLP beside a layer's experts joins them.
enum class SharedMlp {
  added,
  gated,  ///< By a sigmoid for each token.
  /// Each side has norms of its own, and so has the router, whose weights have a gain for each
  /// expert.
  parallel,
};

/// What transformers calls the modules in memory, each within its parent. The defaults are Llama's.
/// A module without a name does not exist.
struct ModuleNames {
  std::string body = "model";
  std::string embedding = "embed_tokens";
  std::string positions;
  std::string blocks = "layers";
  std::string attention_norm = "input_layernorm";
  std::string attention = "self_attn";
  std::string fused_qkv;
  std::string attention_output = "o_proj";
  std::string norm_after_attention;
  std::string mlp_norm = "post_attention_layernorm";
  std::string fused_gate_up;
  std::string up = "up_proj";
  std::string down = "down_proj";
  std::string router = "gate";
  std::string shared_mlp;
  std::string norm_after_mlp;
  std::string final_norm = "norm";

  std::string stored_mlp;  ///< What files may call "mlp".
  /// Endings of tensors that old files hold, and that transformers computes anew, as we do.
  std::vector<std::string> buffers = {"rotary_emb.inv_freq"};
};

/// Patterns of modules and their styles, as in transformers' `base_model_tp_plan`.
using TpRules = std::vector<std::pair<std::string, std::string>>;

/// A decoder as plain values. A family's only job is to fill it from `config.json`.
struct Spec {
  std::string family;
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  bool tied = false;
  int64_t padding = -1;  ///< A token whose row of the embedding gets no gradient from lookups.
  std::vector<Rotary> rotaries;
  int64_t context_limit = 0;       ///< The longest sequence that it is meant for.
  bool learned_positions = false;  ///< It has a table of them, so that limit is firm.
  /// A generation computes its cache anew at the first length that `depends_on_length`.
  bool recomputes_cache = false;
  std::vector<LayerSpec> layers;
  QuantizationConfig quantization;

  NormForm norm;                        ///< One that is centred has a bias.
  Epilogue gate = Epilogue::silu_gate;  ///< Of an MLP. With none, it is two layers and GELU.
  float embedding_scale = 1;
  float attention_cap = 0;  ///< A soft cap, if not 0.
  float logit_cap = 0;      ///< Likewise.
  Routing routing;
  /// With it, experts are weighed by the sigmoids of their scores, as `reweighing` says.
  std::optional<Grouping> grouping;
  Reweighing reweighing;
  Gating gating;
  SharedMlp shared_mlp = SharedMlp::added;

  bool gates_attention = false;  ///< Each head of the queries is followed by a gate for its output.
  bool norms_values = false;     ///< Without a weight.
  bool scales_layers = false;    ///< Each has a factor for its output.
  std::optional<LatentSpec> latent;
  DeltaNetSpec delta_net;
  /// The rows of a second embedding, and the values that it has for each layer. Both may be 0.
  int64_t per_layer_vocabulary = 0;
  int64_t per_layer_width = 0;

  ModuleNames names;
  bool conv1d = false;  ///< The blocks store their weights as inputs by outputs.
  /// So do fused experts, unless they are MXFP4, and the outputs of their gate and up alternate.
  bool interleaved_experts = false;
  /// The other children of a multimodal wrapper, if the text model lies in one.
  std::vector<std::string> towers;
  /// Modules that files may hold and transformers lacks, such as those that predict several tokens.
  /// Any that lie in the body are named within it.
  std::set<std::string, std::less<>> skipped;
  TpRules builtin_tp_plan;  ///< For the families that have one in transformers.
  Json config_tp_plan;      ///< Unchecked, since it matters only to ranks.

  /// Whether the cache of a sequence this long differs from that of its prefix alone.
  bool depends_on_length(int64_t length) const {
    return std::ranges::any_of(
        rotaries, [&](const Rotary& rotary) { return rotary.depends_on_length(length); });
  }
  bool recomputes_cache_at(int64_t length) const {
    return recomputes_cache && depends_on_length(length) && !depends_on_length(length - 1);
  }
};

/// Whether the family, or that of the text model inside a multimodal wrapper, is one that can be
/// run. `read_spec` may still refuse one of its settings.
bool is_runnable(const JsonField& config);

/// Refuses, by name, a family or a setting that cannot be run.
Spec read_spec(const JsonField& config);

}  // namespace shardfit
