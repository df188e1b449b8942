#include "support/tiny_model.h"

#include <fmt/core.h>

#include <cmath>
#include <fstream>
#include <random>

namespace shardfit::test {
namespace {

using Shapes = std::vector<std::pair<std::string, std::vector<int64_t>>>;

Shapes tensors_of(const TinyShape& shape) {
  const int64_t keys = shape.hidden / shape.heads * shape.kv_heads;
  Shapes tensors = {{"model.embed_tokens.weight", {shape.vocabulary, shape.hidden}},
                    {"model.norm.weight", {shape.hidden}}};
  if (!shape.tied) tensors.push_back({"lm_head.weight", {shape.vocabulary, shape.hidden}});
  Shapes linears = {{"self_attn.q_proj", {shape.hidden, shape.hidden}},
                    {"self_attn.k_proj", {keys, shape.hidden}},
                    {"self_attn.v_proj", {keys, shape.hidden}},
                    {"self_attn.o_proj", {shape.hidden, shape.hidden}}};
  const auto add_mlp = [&](const std::string& gate, const std::string& up,
                           const std::string& down) {
    linears.push_back({gate, {shape.ffn, shape.hidden}});
    linears.push_back({up, {shape.ffn, shape.hidden}});
    linears.push_back({down, {shape.hidden, shape.ffn}});
  };
  if (shape.experts == 0) {
    add_mlp("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj");
  } else {
    linears.push_back({"block_sparse_moe.gate", {shape.experts, shape.hidden}});
  }
  for (int64_t expert = 0; expert < shape.experts; ++expert) {
    const std::string prefix = fmt::format("block_sparse_moe.experts.{}.", expert);
    add_mlp(prefix + "w1", prefix + "w3", prefix + "w2");
  }
  for (int64_t layer = 0; layer < shape.layers; ++layer) {
    const std::string prefix = fmt::format("model.layers.{}.", layer);
    tensors.push_back({prefix + "input_layernorm.weight", {shape.hidden}});
    tensors.push_back({prefix + "post_attention_layernorm.weight", {shape.hidden}});
    for (const auto& [name, sizes] : linears) {
      tensors.emplace_back(prefix + name + ".weight", sizes);
      if (shape.biases && shape.experts == 0)
        tensors.push_back({prefix + name + ".bias", {sizes.front()}});
    }
  }
  return tensors;
}

void write_weights(const fs::path& path, const TinyShape& shape) {
  Json::Object entries;
  std::vector<float> values;
  std::minstd_rand random;
  int64_t end = 0;
  for (const auto& [name, sizes] : tensors_of(shape)) {
    const int64_t count = sizes.front() * (sizes.size() == 2 ? sizes.back() : 1);
    entries.emplace_back(name, Json::Object{{"dtype", "F32"},
                                            {"shape", Json::array_of(sizes)},
                                            {"data_offsets", Json::Array{end, end + 4 * count}}});
    end += 4 * count;
    const float spread = sizes.size() == 2 ? 2 / std::sqrt(static_cast<float>(sizes.back())) : 1.5F;
    for (int64_t i = 0; !shape.zeros && i < count; ++i) {
      values.push_back(spread * (static_cast<float>(random()) * 0x1p-30F - 1));
    }
  }
  const std::string header = Json(std::move(entries)).dump();
  const uint64_t length = header.size();
  std::ofstream(path, std::ios::binary)
      << std::string_view(reinterpret_cast<const char*>(&length), sizeof(length)) << header
      << std::string_view(reinterpret_cast<const char*>(values.data()), 4 * values.size());
  fs::resize_file(path, sizeof(length) + length + end);
}

}  // namespace

TinyModel::TinyModel(const TinyShape& shape)
    : config_(Json::Object{{"model_type", "llama"},
                           {"hidden_size", shape.hidden},
                           {"intermediate_size", shape.ffn},
                           {"num_hidden_layers", shape.layers},
                           {"num_attention_heads", shape.heads},
                           {"num_key_value_heads", shape.kv_heads},
                           {"vocab_size", shape.vocabulary},
                           {"tie_word_embeddings", shape.tied},
                           {"attention_bias", shape.biases},
                           {"mlp_bias", shape.biases}}) {
  if (shape.experts > 0) {
    config_.set("model_type", "mixtral");
    config_.set("num_local_experts", shape.experts);
    config_.set("num_experts_per_tok", shape.top_k);
  }
  for (const auto& [key, value] : shape.more_config) config_.set(key, value);
  folder_.write("config.json", config_.dump());
  write_weights(path() / "model.safetensors", shape);
  checkpoint_ = std::make_unique<Checkpoint>(hub::open_source(path(), "", {}));
}

Graph TinyModel::unfused() const {
  return build_graph(read_model_config(JsonField(config_, "config.json")), *checkpoint_, {});
}

Graph TinyModel::fused() const {
  Graph graph = unfused();
  fuse(graph);
  return graph;
}

}  // namespace shardfit::test
