// Builds softmax attention, with GQA, QK norm, RoPE, sinks, output gates and shared KV caches.

#include "model/layers/sublayers.h"

namespace shardfit {
namespace {

/// Returns the queries, then the keys and the values unless the layer takes those from elsewhere.
std::vector<ActivationId> project_qkv(GraphBuilder& builder, const std::string& module,
                                      ActivationId x, const LayerConfig& layer) {
  const ModelConfig& config = builder.config();
  const auto in = [&](const std::string& child) { return module + "." + child; };
  const Dimension kv_heads{Axis::kv_heads, layer.kv_heads * layer.head_dim};
  std::vector<GraphBuilder::Part> parts = {
      {in("q_proj"),
       {Axis::query_heads, layer.query_heads * layer.head_dim * (config.gated_attention ? 2 : 1)}}};
  if (!layer.kv_source) parts.push_back({in("k_proj"), kv_heads});
  if (!layer.kv_source && !layer.values_are_keys) parts.push_back({in("v_proj"), kv_heads});
  const std::string fused = config.names.fused_qkv.empty() ? "" : in(config.names.fused_qkv);
  if (!config.interleaved_qkv) return builder.projections(fused, x, layer.qkv_bias, parts);
  const ActivationId all = builder.linear(fused, x, {Axis::query_heads, 3 * kv_heads.size},
                                          builder.hidden(), layer.qkv_bias);
  return builder.deinterleave(all, parts, layer.kv_heads);
}

}  // namespace

ActivationId softmax_attention(GraphBuilder& builder, const std::string& module, ActivationId x,
                               int index, std::map<int, KeysAndValues>& cached) {
  const ModelConfig& config = builder.config();
  const LayerConfig& layer = config.layers[index];
  const int64_t head_dim = layer.head_dim;
  const auto in = [&](const std::string& child) { return module + "." + child; };
  const std::vector<ActivationId> projected = project_qkv(builder, module, x, layer);

  // The keys are included unless an earlier layer supplies them. The RoPE nodes are kept adjacent,
  // so that a GPU can fuse them.
  std::vector<std::pair<std::string, ActivationId>> queries_and_keys = {{"q", projected.front()}};
  if (!layer.kv_source) queries_and_keys.emplace_back("k", projected[1]);
  ActivationId& queries = queries_and_keys.front().second;
  if (config.gated_attention)
    queries = builder.slice(in("queries"), queries, {2 * head_dim, {0, head_dim}});
  ActivationId values = projected.back();
  if (config.value_norm && !layer.kv_source) {
    values = builder.add_same_width(node::WeightlessRmsNorm{head_dim, config.norm.epsilon},
                                    in("v_norm"), {values});
  }
  for (auto& [name, value] : queries_and_keys) {
    if (layer.qk_norm) value = builder.norm(in(name + "_norm"), value, {Axis::head_dim, head_dim});
  }
  for (auto& [name, value] : queries_and_keys) {
    if (layer.rotary)
      value = builder.add_same_width(node::Rope{*layer.rotary, head_dim}, in(name + "_rotated"),
                                     {value});
  }

  std::vector<ParameterId> sinks;
  if (layer.sinks)
    sinks = {builder.binder().plain(in("sinks"), {{Axis::query_heads, layer.query_heads}})};
  if (!layer.kv_source) {
    cached[index] = {queries_and_keys.back().second, values,
                     builder.graph().add_state({layer.kv_heads, head_dim, layer.window,
                                                builder.binder().kv_cache_rule(module, "k"),
                                                builder.binder().kv_cache_rule(module, "v")})};
  }
  const KeysAndValues& used = cached.at(layer.kv_source.value_or(index));
  builder.graph().states[used.state].is_shared = layer.kv_source.has_value();
  const ActivationId attended =
      builder.add(node::Attention{used.state, layer.attention_scale, config.attention_cap},
                  in("attended"), builder.width(queries), {queries, used.keys, used.values}, sinks);
  if (!config.gated_attention) return attended;
  const ActivationId gates =
      builder.slice(in("gates"), projected.front(), {2 * head_dim, {head_dim, 2 * head_dim}});
  return builder.add_same_width(node::SigmoidGate{}, in("gated"), {gates, attended});
}

}  // namespace shardfit
