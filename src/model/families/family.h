// The model families and their helpers. A family is a function from `config.json` to `ModelConfig`.

#pragma once

#include "model/families/model_config.h"
#include "quant/cpu_workspace.h"

namespace shardfit::family {

ModelConfig deepseek_v3(const JsonField& json);
ModelConfig gemma2(const JsonField& json);
ModelConfig gemma3_text(const JsonField& json);
ModelConfig gemma4_text(const JsonField& json);
ModelConfig gemma4_unified_text(const JsonField& json);
ModelConfig gpt2(const JsonField& json);
ModelConfig gpt_neox(const JsonField& json);
ModelConfig gpt_oss(const JsonField& json);
ModelConfig llama(const JsonField& json);
ModelConfig mistral(const JsonField& json);
ModelConfig mixtral(const JsonField& json);
ModelConfig phi3(const JsonField& json);
ModelConfig qwen2(const JsonField& json);
ModelConfig qwen3(const JsonField& json);
ModelConfig qwen3_5_moe_text(const JsonField& json);
ModelConfig qwen3_5_text(const JsonField& json);
ModelConfig qwen3_moe(const JsonField& json);
ModelConfig qwen3_next(const JsonField& json);

/// The defaults of the family's config class in transformers. 0 means that the value is computed
/// from the other sizes.
struct Defaults {
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t ffn = 0;
  int64_t layers = 32;
  int64_t heads = 32;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int64_t max_positions = 0;
  double epsilon = 1e-6;
  bool tied = false;
  int64_t pad_token_id = -1;  ///< -1 means none.
};

/// The key names in a family's `config.json`.
struct Keys {
  const char* hidden = "hidden_size";
  const char* ffn = "intermediate_size";
  const char* layers = "num_hidden_layers";
  const char* heads = "num_attention_heads";
  bool supports_gqa = true;  ///< The family has `num_key_value_heads` and `head_dim`.
  const char* max_positions = "max_position_embeddings";
  const char* epsilon = "rms_norm_eps";
  bool reads_per_layer_config = false;  ///< The family reads `per_layer_config` itself.
};

/// The key names of the MoE settings.
struct ExpertKeys {
  const char* count = "num_local_experts";
  const char* alias = "num_experts";
  const char* top_k = "num_experts_per_tok";
};

/// Reads the sizes that all families have, and sets Llama's tensor-parallel plan. All layers come
/// out identical, and `context_limit` does not yet include RoPE scaling.
ModelConfig read_decoder(const JsonField& json, const Defaults& defaults, const Keys& keys = {});

/// Reads the width of a layer. Returns `fallback` if the field is absent.
int64_t read_width(const JsonField& field, int64_t fallback);

/// Reads an integer from 1 to `maximum`. Returns `fallback` if the field is absent.
int64_t read_count(const JsonField& field, int64_t fallback, int64_t maximum);

/// Reads a head dimension, which must be even. Returns `fallback` if the field is absent or null.
int64_t read_head_dim(const JsonField& field, int64_t fallback, int64_t maximum = cpu::kMaxHeadDim);

/// Reads the number of KV heads, which must divide `query_heads`. Returns `fallback` if the field
/// is absent. Returns `query_heads` if the field is null, or in place of a `fallback` of 0.
int64_t read_kv_heads(const JsonField& field, int64_t fallback, int64_t query_heads);

/// Returns one entry for each layer, or nothing if `layer_types` is absent.
std::vector<JsonField> read_layer_types(const JsonField& json, const ModelConfig& config);

/// Adds the tensor-parallel rules of a gated MLP to the built-in plan.
void add_mlp_tp_rules(const std::string& module, ModelConfig& config);

/// Reads a positive number. Returns `fallback` if the field is absent.
float read_positive(const JsonField& field, float fallback);

/// Returns the gating function for an activation name such as "silu".
Epilogue read_gate(const JsonField& activation, const char* fallback = "silu");

/// Throws if the field is true. Use it for an unsupported setting that would change the model's
/// output.
void require_false(const JsonField& field);

/// Applies `attention_bias` to all four attention projections of every layer.
void read_attention_bias(const JsonField& json, bool fallback, ModelConfig& config);

void add_rotary(const RotarySettings& settings, ModelConfig& config);

/// Makes every layer an MoE layer, and reads the top-k.
void read_experts(const JsonField& json, int64_t default_experts, int64_t default_top_k,
                  ModelConfig& config, int64_t min_experts = 1, const ExpertKeys& keys = {});

/// Throws unless the activation is SiLU. Use it for experts that support only SiLU.
void require_silu(const JsonField& activation);

/// Reads `sliding_window`. Returns `fallback` if the field is absent, and 0 if it is null.
int64_t read_window(const JsonField& json, int64_t fallback = 4096);

/// Says which layers use a sliding window if the config has no `layer_types`. Layers before `first`
/// use full attention. If `period` is N > 0, so does every Nth layer. All other layers use the
/// window.
struct WindowPattern {
  int64_t first = 0;
  int64_t period = 0;
};

/// Sets `window` on the layers that `layer_types` marks as sliding. Without `layer_types`,
/// `pattern` selects the layers.
void assign_windows(const JsonField& json, int64_t window, WindowPattern pattern,
                    ModelConfig& config);

/// Sets `window` on every layer, and rejects a `layer_types` that disagrees.
void assign_uniform_window(const JsonField& json, int64_t window, ModelConfig& config);

Defaults gemma_defaults(int64_t vocabulary, int64_t layers, int64_t max_positions);

/// Reads the settings that all Gemma versions share.
void read_gemma_blocks(const JsonField& json, float logit_cap, ModelConfig& config);

/// Reads the settings that Gemma 2 and Gemma 3 share.
ModelConfig read_gemma(const JsonField& json, int64_t vocabulary, int64_t max_positions,
                       float logit_cap);

/// Removes the experts from the dense layers, which `mlp_only_layers` and `decoder_sparse_step`
/// select. The experts of the other layers get `moe_intermediate_size`.
void assign_qwen_experts(const JsonField& json, int64_t default_ffn, ModelConfig& config);

/// Reads Qwen's `sliding_window`, which applies only with `use_sliding_window`.
int64_t read_qwen_window(const JsonField& json);

/// Sets Qwen's sliding window on the layers whose index is at least `max_window_layers`.
void assign_qwen_windows(const JsonField& json, ModelConfig& config);

}  // namespace shardfit::family
