// GPT-2: LayerNorm, learned positions and Conv1D weights.

#include "base/error.h"
#include "model/families/family.h"

namespace shardfit::family {

ModelConfig gpt2(const JsonField& json) {
  // transformers also accepts the standard key names, and prefers them.
  const auto key = [&](const char* standard, const char* own) {
    return json[standard].given() ? standard : own;
  };
  ModelConfig config = read_decoder(json,
                                    {.vocabulary = 50'257,
                                     .hidden = 768,
                                     .layers = 12,
                                     .heads = 12,
                                     .max_positions = 1024,
                                     .epsilon = 1e-5,
                                     .tied = true},
                                    {.hidden = key("hidden_size", "n_embd"),
                                     .ffn = "n_inner",
                                     .layers = key("num_hidden_layers", "n_layer"),
                                     .heads = key("num_attention_heads", "n_head"),
                                     .supports_gqa = false,
                                     .max_positions = key("max_position_embeddings", "n_positions"),
                                     .epsilon = "layer_norm_epsilon"});
  require_false(json["add_cross_attention"]);
  const JsonField activation = json["activation_function"];
  if (read_gate(activation, "gelu_new") != Epilogue::gelu_gate) {
    activation.reject(fmt::format("is {}, but GPT-2 supports only the tanh approximation of GELU",
                                  quote(activation.string())));
  }
  const bool scaled = json["scale_attn_weights"].boolean_or(true);
  const bool by_depth = json["scale_attn_by_inverse_layer_idx"].boolean_or(false);
  for (size_t i = 0; i < config.layers.size(); ++i) {
    LayerConfig& layer = config.layers[i];
    if (!scaled) layer.attention_scale = 1;
    if (by_depth) layer.attention_scale /= static_cast<float>(i + 1);
    layer.qkv_bias = layer.output_bias = layer.mlp_bias = true;
    layer.rotary.reset();
  }
  config.gate = Epilogue::none;
  config.pad_token_id = -1;
  config.float_inputs = ModelConfig::FloatInputs::lm_head;
  config.builtin_tp_plan.clear();
  config.norm.is_layer_norm = config.learned_positions = config.conv1d = true;
  config.names = {.base_model = "transformer",
                  .embedding = "wte",
                  .positions = "wpe",
                  .blocks = "h",
                  .attention_norm = "ln_1",
                  .attention = "attn",
                  .fused_qkv = "c_attn",
                  .attention_output = "c_proj",
                  .mlp_norm = "ln_2",
                  .up = "c_fc",
                  .down = "c_proj",
                  .final_norm = "ln_f",
                  .buffers = {".attn.bias", ".attn.masked_bias"}};
  return config;
}

}  // namespace shardfit::family
