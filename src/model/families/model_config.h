// `ModelConfig`: the architecture of a decoder as plain values, read from `config.json`.

#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/json.h"
#include "checkpoint/formats/quantization_config.h"
#include "model/layers/rotary.h"
#include "quant/op_params.h"

namespace shardfit {

/// These limits are far above any real model, and low enough that no size in bytes overflows.
namespace limits {

constexpr int64_t kWidth = int64_t{1} << 20;
constexpr int64_t kHeads = 4096;
constexpr int64_t kExperts = 4096;

}  // namespace limits

/// A branch of a block, whose output is added to the residual stream.
enum class Sublayer {
  attention,  ///< Softmax attention, or MLA if the model has an `MlaConfig`.
  delta_net,
  feed_forward,     ///< An MLP or an MoE.
  per_layer_input,  ///< Gates the hidden state by the layer's own embedding (Gemma 4).
};

struct LayerConfig {
  /// The sublayers in the order that they run. Exactly one is attention or a delta-net.
  std::vector<Sublayer> sublayers = {Sublayer::attention, Sublayer::feed_forward};
  int64_t query_heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;  ///< In MLA, this is the width of only the RoPE part of a key.
  int64_t ffn = 0;       ///< Intermediate size of the MLP, or of each expert.
  int64_t experts = 0;
  int64_t dense_ffn = 0;  ///< Intermediate size of the shared expert, or 0.
  /// Sliding window in tokens, including the current token. 0 means full attention.
  int64_t window = 0;
  std::optional<int> rotary = 0;  ///< An index into `ModelConfig::rotaries`.
  float attention_scale = 0;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;  ///< Also applies to the router and the experts.
  bool qk_norm = false;   ///< Each query head and key head is normalized.
  bool sinks = false;
  /// There is no `v_proj`. The output of `k_proj` also serves as the values.
  bool values_are_keys = false;
  std::optional<int> kv_source;  ///< The earlier layer whose KV cache this layer uses.
};

/// Multi-head latent attention (MLA), where all keys and values derive from one latent per token.
struct MlaConfig {
  int64_t query_rank = 0;  ///< `q_lora_rank`, or 0 if queries have a single projection.
  int64_t kv_rank = 0;
  /// Width of the part of a key that RoPE does not rotate. The rotated part comes after it, and is
  /// shared by all heads.
  int64_t nope_dim = 0;
  int64_t value_dim = 0;
  bool interleaved = false;  ///< RoPE rotates pairs of adjacent elements.
};

struct DeltaNetConfig {
  DeltaNetShape heads;
  int64_t conv_kernel_size = 0;
  /// The layer has only two input projections, whose outputs are ordered by key head (Qwen3-Next).
  bool grouped = false;
};

/// How the shared expert of an MoE layer is combined with the routed experts.
enum class SharedMlp {
  added,
  gated,  ///< Scaled by a sigmoid gate for each token, then added.
  /// As in Gemma 4. The MLP, the experts and the router each have their own norms, and the routing
  /// weights have a scale for each expert.
  parallel,
};

/// The module names that transformers uses in memory, each relative to its parent. The defaults are
/// Llama's. An empty name means that the model lacks the module.
struct ModuleNames {
  static constexpr const char* kLmHead = "lm_head";

  std::string base_model = "model";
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

  std::string stored_mlp;      ///< Another name that checkpoints may use for "mlp".
  std::string stored_lm_head;  ///< Another name that checkpoints may use for `kLmHead`.
  /// Name suffixes of buffers that old checkpoints store. Like transformers, we recompute them.
  std::vector<std::string> buffers = {"rotary_emb.inv_freq"};
};

/// Where a checkpoint keeps its multi-token prediction (MTP) head. The head's block is configured
/// like the model's last block with attention.
struct MtpNames {
  std::string module;  ///< As in `ModelConfig::skipped`. The other names are relative to it.
  std::string embedding_norm;
  std::string hidden_norm;
  std::string projection;
  std::string block;  ///< Empty if the head's own module is the block.
  std::string final_norm;
};

/// Module patterns and their parallel styles, as in transformers' `base_model_tp_plan`.
using TpRules = std::vector<std::pair<std::string, std::string>>;

/// The architecture of a decoder. A model family's only job is to fill this from `config.json`.
struct ModelConfig {
  std::string family;
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  bool tied = false;
  /// The embedding's `padding_idx`, or -1. Lookups give that row no gradient.
  int64_t pad_token_id = -1;
  std::vector<Rotary> rotaries;
  /// The longest sequence that the model is meant for, in tokens.
  int64_t context_limit = 0;
  /// Position embeddings are learned, so `context_limit` is a hard limit.
  bool learned_positions = false;
  /// Generation recomputes the KV cache when a sequence grows long enough to change RoPE's
  /// frequencies, as in Phi-3.
  bool recomputes_cache = false;
  /// The keys have such large values that bf16 would round away the differences between them. So
  /// the KV cache defaults to float32.
  bool needs_f32_kv_cache = false;
  /// The linear layers whose inputs have too many outliers to be quantized by `--activations auto`.
  enum class FloatInputs { none, lm_head, all } float_inputs = FloatInputs::none;
  std::vector<LayerConfig> layers;
  QuantizationConfig quantization;

  NormParams norm;  ///< If this selects LayerNorm, each norm also has a bias.
  /// The MLP's gating function. With `none`, the MLP is two linear layers around a GELU.
  Epilogue gate = Epilogue::silu_gate;
  /// An ungated MLP uses the erf form of GELU, not the tanh approximation.
  bool exact_gelu = false;
  /// All sublayers read the block's input, as in GPT-NeoX.
  bool parallel_residual = false;
  float embedding_scale = 1;
  float attention_cap = 0;  ///< Soft cap of the attention scores, or 0.
  float logit_cap = 0;      ///< Soft cap of the logits, or 0.
  RouterParams routing;
  /// Set for DeepSeek's group-limited routing. The routing weights are then the sigmoids of the
  /// scores, adjusted by `router_weights`.
  std::optional<ExpertGroups> grouping;
  RouterWeightParams router_weights;
  GluParams gating;
  SharedMlp shared_mlp = SharedMlp::added;

  /// In `q_proj`, each query head is followed by a gate for that head's output.
  bool gated_attention = false;
  bool value_norm = false;        ///< The values go through an RMSNorm without a weight.
  bool has_layer_scalar = false;  ///< Each layer multiplies its output by a stored scalar.
  std::optional<MlaConfig> mla;
  DeltaNetConfig delta_net;
  /// The vocabulary size of Gemma 4's per-layer embedding, and the width that each layer gets from
  /// it. Both are 0 in other models.
  int64_t per_layer_vocabulary = 0;
  int64_t per_layer_width = 0;

  ModuleNames names;
  bool conv1d = false;  ///< Block weights are stored [in, out], as in GPT-2.
  /// The outputs of `fused_qkv` are the query, key and value of the first head, then those of the
  /// second head, and so on.
  bool interleaved_qkv = false;
  /// In the fused expert weights, the outputs of gate and up alternate. Those weights are also
  /// stored transposed, as [in, out], unless they are MXFP4.
  bool interleaved_experts = false;
  /// In a multimodal model, the modules beside the text model, such as the vision tower.
  std::vector<std::string> towers;
  /// Modules that checkpoints may hold but transformers does not load, such as MTP layers. Those
  /// inside the base model are named relative to the base model.
  std::set<std::string, std::less<>> skipped;
  std::optional<MtpNames> mtp;  ///< Set if checkpoints of this model may have an MTP head.
  TpRules builtin_tp_plan;      ///< Empty unless transformers has a plan for the family.
  Json config_tp_plan;          ///< Validated only when tensor parallelism uses it.

  /// Whether RoPE's frequencies change at this length, so that a cached prefix cannot be reused.
  bool depends_on_length(int64_t length) const {
    return std::ranges::any_of(
        rotaries, [&](const Rotary& rotary) { return rotary.depends_on_length(length); });
  }
  bool recomputes_cache_at(int64_t length) const {
    return recomputes_cache && depends_on_length(length) && !depends_on_length(length - 1);
  }
};

/// Whether shardfit can run the model's family. For a multimodal model, only the text model counts.
/// `read_model_config` may still reject a setting.
bool is_runnable(const JsonField& json);

/// Reads `config.json`. An unsupported family or setting is an error that names it.
ModelConfig read_model_config(const JsonField& json);

}  // namespace shardfit
