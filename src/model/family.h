#pragma once

#include "encoding/cpu_workspace.h"
#include "model/spec.h"

namespace shardfit::family {

Spec deepseek_v3(const JsonField& config);
Spec gemma2(const JsonField& config);
Spec gemma3_text(const JsonField& config);
Spec gemma4_text(const JsonField& config);
Spec gemma4_unified_text(const JsonField& config);
Spec gpt2(const JsonField& config);
Spec gpt_oss(const JsonField& config);
Spec llama(const JsonField& config);
Spec mistral(const JsonField& config);
Spec mixtral(const JsonField& config);
Spec phi3(const JsonField& config);
Spec qwen2(const JsonField& config);
Spec qwen3(const JsonField& config);
Spec qwen3_5_moe_text(const JsonField& config);
Spec qwen3_5_text(const JsonField& config);
Spec qwen3_moe(const JsonField& config);
Spec qwen3_next(const JsonField& config);

/// What a family's class in transformers assumes for keys that are absent. 0 derives the value.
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
  int64_t padding = -1;  ///< -1 is none.
};

/// What a family's config calls them.
struct Keys {
  const char* hidden = "hidden_size";
  const char* ffn = "intermediate_size";
  const char* layers = "num_hidden_layers";
  const char* heads = "num_attention_heads";
  bool groups_heads = true;  ///< It reads `num_key_value_heads` and `head_dim`.
  const char* max_positions = "max_position_embeddings";
  const char* epsilon = "rms_norm_eps";
  bool layers_differ = false;  ///< The family reads `per_layer_config` itself.
};

/// The same for experts.
struct ExpertKeys {
  const char* count = "num_local_experts";
  const char* alias = "num_experts";
  const char* chosen = "num_experts_per_tok";
};

/// The sizes that all families have, and Llama's tensor-parallel plan. The layers come out alike,
/// and `context_limit` unscaled.
Spec read_decoder(const JsonField& config, const Defaults& defaults, const Keys& keys = {});

/// The width of a layer, or `fallback` if it is absent.
int64_t read_width(const JsonField& field, int64_t fallback);

/// `fallback` if it is absent.
int64_t read_count(const JsonField& field, int64_t fallback, int64_t highest);

/// The even length of a head, or `fallback` if it is absent or null.
int64_t read_head_dim(const JsonField& field, int64_t fallback,
                      int64_t highest = cpu::kLargestHeadDim);

/// `fallback` if it is absent and not 0, and else as many as `query_heads`, which it must divide.
int64_t read_kv_heads(const JsonField& field, int64_t fallback, int64_t query_heads);

/// An entry for each layer, or none if the list is absent.
std::vector<JsonField> read_layer_types(const JsonField& config, const Spec& spec);

/// Cuts an MLP among ranks.
void add_mlp_rules(const std::string& module, Spec& spec);

/// A number above zero, or `fallback` if it is absent.
float read_positive(const JsonField& field, float fallback);

/// The gate that an activation's name stands for.
Epilogue read_gate(const JsonField& activation, const char* fallback = "silu");

/// Refuses a setting that would change the arithmetic.
void require_false(const JsonField& field);

/// Gives the layers `attention_bias`, on all four projections.
void read_attention_bias(const JsonField& config, bool fallback, Spec& spec);

void add_rotary(const RotarySettings& settings, Spec& spec);

/// Gives all layers experts, and says how many a token chooses.
void read_experts(const JsonField& config, int64_t default_experts, int64_t default_chosen,
                  Spec& spec, int64_t fewest = 1, const ExpertKeys& keys = {});

/// For experts that have no other gate than SiLU.
void require_silu(const JsonField& activation);

/// `sliding_window`: `fallback` if absent, 0 if null.
int64_t read_window(const JsonField& config, int64_t fallback = 4096);

/// The layers that slide where a config does not list them: those from `first` on, apart from the
/// last of each `period`, if there is one.
struct WindowPattern {
  int64_t first = 0;
  int64_t period = 0;
};

/// Gives `window` to the layers that `layer_types` marks, or else to those of the pattern.
void assign_windows(const JsonField& config, int64_t window, WindowPattern pattern, Spec& spec);

/// For a family that gives every layer the window, whatever `layer_types` may say.
void assign_one_window(const JsonField& config, int64_t window, Spec& spec);

/// `fallback` if it is absent, and 0 if it is null.
float read_cap(const JsonField& field, float fallback);

/// What all Gemmas share.
void read_gemma_blocks(const JsonField& config, float logit_cap, Spec& spec);

/// What Gemma 2 and 3 share.
Spec read_gemma(const JsonField& config, int64_t vocabulary, int64_t max_positions,
                float logit_cap);

/// Takes the experts from the layers that `mlp_only_layers` and `decoder_sparse_step` leave dense,
/// and gives the others `moe_intermediate_size`.
void assign_qwen_experts(const JsonField& config, int64_t default_ffn, Spec& spec);

/// Qwen's `sliding_window` counts only with `use_sliding_window`.
int64_t read_qwen_window(const JsonField& config);

/// Gives that to the layers from `max_window_layers` on.
void assign_qwen_windows(const JsonField& config, Spec& spec);

}  // namespace shardfit::family
