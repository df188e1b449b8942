// GPT-NeoX and Pythia: a parallel residual, LayerNorm, partial RoPE and QKV interleaved by head.

#include "base/error.h"
#include "checkpoint/tensor_roles.h"
#include "model/families/family.h"

namespace shardfit::family {

ModelConfig gpt_neox(const JsonField& json) {
  ModelConfig config = read_decoder(json,
                                    {.vocabulary = 50'432,
                                     .hidden = 6144,
                                     .ffn = 24'576,
                                     .layers = 44,
                                     .heads = 64,
                                     .max_positions = 2048,
                                     .epsilon = 1e-5},
                                    {.supports_gqa = false, .epsilon = "layer_norm_eps"});
  const std::string activation = json["hidden_act"].string_or("gelu");
  if (!is_one_of(activation, {"gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"})) {
    json["hidden_act"].reject(fmt::format(
        "is {}, but only 'gelu', 'gelu_new', 'gelu_fast' and 'gelu_pytorch_tanh' are supported",
        quote(activation)));
  }
  config.gate = Epilogue::none;
  config.exact_gelu = activation == "gelu";

  // transformers would size RoPE by `head_dim`, but not the heads.
  const int64_t head_dim = config.layers.front().head_dim;
  if (read_head_dim(json["head_dim"], head_dim) != head_dim) {
    json["head_dim"].reject("must be 'hidden_size' divided by 'num_attention_heads'");
  }
  RotarySettings rotary(json, 10'000, "rotary_emb_base");
  if (!rotary.scaling["partial_rotary_factor"].given()) rotary.fraction = json["rotary_pct"];
  rotary.default_fraction = 0.25;
  rotary.may_be_partial = true;
  add_rotary(rotary, config);

  read_attention_bias(json, true, config);
  for (LayerConfig& layer : config.layers) layer.mlp_bias = true;
  config.parallel_residual = json["use_parallel_residual"].boolean_or(true);
  config.norm.is_layer_norm = config.interleaved_qkv = true;
  config.pad_token_id = -1;
  config.needs_f32_kv_cache = true;
  config.float_inputs = ModelConfig::FloatInputs::all;
  config.names = {.base_model = "gpt_neox",
                  .embedding = "embed_in",
                  .attention = "attention",
                  .fused_qkv = "query_key_value",
                  .attention_output = "dense",
                  .up = "dense_h_to_4h",
                  .down = "dense_4h_to_h",
                  .final_norm = "final_layer_norm",
                  .stored_lm_head = "embed_out",
                  .buffers = {"rotary_emb.inv_freq", ".attention.bias", ".attention.masked_bias"}};
  config.builtin_tp_plan = {{"layers.*.attention.query_key_value", "colwise"},
                            {"layers.*.attention.dense", "rowwise"},
                            {"layers.*.mlp.dense_h_to_4h", "colwise"},
                            {"layers.*.mlp.dense_4h_to_h", "rowwise"}};
  return config;
}

}  // namespace shardfit::family
