#include "model/generic/loaded_names.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"

namespace shardfit {
namespace {

constexpr size_t kMaxNameBytes = 1024;

/// A rename applies at the start of a name, or anywhere if `from` begins with a dot. Of the renames
/// for the start, only the first match is applied.
struct Rename {
  std::string_view from;
  std::string_view to;
};

std::vector<Rename> family_renames(std::string_view type) {
  if (type == "nemotron_h") return {{"backbone.", "model."}};
  if (type == "exaone") {
    return {{"transformer.wte.", "model.embed_tokens."},
            {"transformer.h.", "model.layers."},
            {"transformer.ln_f.", "model.norm."}};
  }
  if (is_one_of(type, {"qwen2_vl", "qwen2_5_vl"})) {
    return {{"visual.", "model.visual."},
            {"model.embed_tokens.", "model.language_model.embed_tokens."},
            {"model.layers.", "model.language_model.layers."},
            {"model.norm.", "model.language_model.norm."}};
  }
  if (type == "deepseek_v4") {
    return {{"embed.", "embed_tokens."},
            {"head.", "lm_head."},
            {"hc_head_", "hc_head.hc_"},
            {".attn.", ".self_attn."},
            {".attn_norm.", ".input_layernorm."},
            {".hc_attn_", ".attn_hc."},
            {".ffn.", ".mlp."},
            {".ffn_norm.", ".post_attention_layernorm."},
            {".hc_ffn_", ".ffn_hc."}};
  }
  if (type == "ernie4_5_moe") return {{".mlp.moe_statics.", ".mlp.gate.moe_statics."}};
  if (is_one_of(type, {"vit", "deit", "beit"})) {
    return {{"encoder.layer.", "layers."}, {".encoder.layer.", ".layers."}};
  }
  if (type == "phimoe") {
    return {{".block_sparse_moe.gate.", ".mlp.router."}, {".block_sparse_moe.", ".mlp."}};
  }
  if (is_one_of(type, {"minimax", "minimax_m2", "kimi_linear"})) {
    return {{".block_sparse_moe.", ".mlp."}};
  }
  if (type.starts_with("granitemoe")) {
    return {{".block_sparse_moe.input_linear.", ".block_sparse_moe.experts.gate_up_proj."},
            {".block_sparse_moe.output_linear.", ".block_sparse_moe.experts.down_proj."}};
  }
  return {};
}

/// A multimodal wrapper is saved around a whole language model, but is loaded with the LM head
/// outside that model.
std::vector<Rename> wrapper_renames(const HfConfig& config, const Checkpoint& checkpoint) {
  constexpr std::string_view kInner = "language_model.model.";
  const auto first = checkpoint.tensors().lower_bound(kInner);
  const bool is_wrapper = first != checkpoint.tensors().end() && first->first.starts_with(kInner);
  const bool has_own_code = config.root()["auto_map"].given();
  const bool keeps_head_inside =
      is_one_of(config.type(), {"llama4", "blip-2", "instructblip", "instructblipvideo"});
  if (!is_wrapper || has_own_code || keeps_head_inside) return {};
  return {
      {"language_model.lm_head.", "lm_head."}, {kInner, "model.language_model."}, {"", "model."}};
}

void apply_renames(const std::vector<Rename>& renames, std::string& name) {
  bool has_new_start = false;
  for (const Rename& rename : renames) {
    if (rename.from.starts_with('.')) {
      const size_t at = name.find(rename.from);
      if (at != std::string::npos) name.replace(at, rename.from.size(), rename.to);
    } else if (!has_new_start && name.starts_with(rename.from)) {
      name.replace(0, rename.from.size(), rename.to);
      has_new_start = true;
    }
  }
}

/// If the block names show that the base model's prefix was not saved, returns that prefix.
std::string missing_prefix(const HfConfig& config, std::string_view block) {
  const std::string& type = config.type();
  if (config.architecture().ends_with("Model") && !config.generates()) return "";
  if (config.root()["auto_map"].given()) return "";
  const std::string_view stack = parent_of(block);
  if (is_one_of(stack, {"h", "blocks"})) return type == "rwkv" ? "rwkv." : "transformer.";
  if (stack == "encoder.layer" && !config.architecture().empty()) {
    return is_one_of(type, {"xlm-roberta", "camembert"}) ? "roberta." : type + ".";
  }
  if (!is_one_of(stack, {"layers", "decoder.layers", "encoder.layers"})) return "";
  if (type == "gpt_neox_japanese") return type + ".";
  return contains_any(type, {"mamba"}) ? "backbone." : "model.";
}

}  // namespace

std::vector<NamedTensor> loaded_names(const HfConfig& config, const Checkpoint& checkpoint) {
  std::vector<Rename> renames = wrapper_renames(config, checkpoint);
  std::ranges::copy(family_renames(config.type()), std::back_inserter(renames));

  std::vector<NamedTensor> named;
  named.reserve(checkpoint.tensors().size());
  std::string first_block;
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    if (name.size() > kMaxNameBytes) {
      fail("{}: the name of tensor {} is longer than the limit of {} bytes",
           checkpoint.file_of(tensor), quote(name), kMaxNameBytes);
    }
    std::string& loaded = named.emplace_back(NamedTensor{name, &tensor}).name;
    apply_renames(renames, loaded);
    if (first_block.empty()) first_block = block_of(loaded);
  }
  if (const std::string prefix = missing_prefix(config, first_block); !prefix.empty()) {
    for (NamedTensor& tensor : named) {
      if (!tensor.name.starts_with("lm_head.")) tensor.name.insert(0, prefix);
    }
  }
  return named;
}

std::string tied_lm_head_name(const HfConfig& config, std::string_view embedding) {
  if (config.type() == "whisper") return "proj_out";
  if (config.type() == "gpt_neox_japanese") return "embed_out";
  if (is_one_of(config.type(), {"biogpt", "trocr"})) return "output_projection";
  return embedding.starts_with("language_model.") ? "language_model.lm_head" : "lm_head";
}

std::string_view block_of(std::string_view name) {
  const std::string_view owner = parent_of(parent_of(name));
  for (size_t begin = owner.find('.'); begin != std::string_view::npos;) {
    const size_t end = owner.find('.', begin + 1);
    const std::string_view block = owner.substr(0, end);
    if (is_index(block.substr(begin + 1))) return block;
    begin = end;
  }
  return {};
}

bool is_index(std::string_view segment) {
  return !segment.empty() &&
         std::ranges::all_of(segment, [](char c) { return c >= '0' && c <= '9'; });
}

}  // namespace shardfit
