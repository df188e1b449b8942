// Lists the model families whose quantized checkpoints transformers 5.27 handles specially.
#pragma once

#include "checkpoint/tensor_roles.h"

namespace shardfit {

/// Whether the family's code reads the `weight` of linear layers, which packed layers lack.
inline bool reads_layer_weights(std::string_view model_type) {
  return is_one_of(
      model_type, {"falcon", "falcon_mamba", "gpt_bigcode", "mamba", "mamba2", "modernbert-decoder",
                   "nanochat", "recurrent_gemma", "rwkv", "t5", "xlstm"});
}

/// Whether fused linear layers are split while loading, which works only with per-channel scales.
inline bool splits_layers(std::string_view model_type) {
  return is_one_of(model_type, {"hrm_text", "lara_mini", "param2moe", "sarvam_moe"});
}

/// Whether linear layers are renamed while loading, so that names in the config would not match.
inline bool renames_layers(std::string_view model_type) {
  const Words kFamilies = {"axk2",
                           "bailing_hybrid",
                           "cosmos3_edge",
                           "cosmos3_omni",
                           "deepseek_v4",
                           "dory",
                           "exaone",
                           "glm5_next",
                           "hy_v3",
                           "hy_v4",
                           "hy_v4_vl",
                           "kimi_linear",
                           "laguna",
                           "lfm3",
                           "lfm3_vl",
                           "minicpm5_moe",
                           "minimax_m3_vl",
                           "mistral_large4",
                           "modernbert-decoder",
                           "molmo2",
                           "molmo3",
                           "ovis2_5",
                           "step3p7"};
  return splits_layers(model_type) || model_type.starts_with("inkling") ||
         is_one_of(model_type, kFamilies);
}

/// Whether unquantized routers or norms are lost when a quantized checkpoint is loaded.
inline bool misreads_unquantized_tensors(std::string_view model_type) {
  return model_type == "ergo";
}

}  // namespace shardfit
