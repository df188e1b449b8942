// Builds softmax attention, with GQA, QK norm, RoPE, sinks, output gates and shared KV caches.

#include "model/mixers.h"

namespace shardfit::mixer {

ValueId attention(StepWriter& writer, const std::string& module, ValueId x, int index,
                  std::map<int, KeysAndValues>& cached) {
  const Spec& spec = writer.spec();
  const LayerSpec& layer = spec.layers[index];
  const int64_t head_dim = layer.head_dim;
  const auto in = [&](const std::string& child) { return module + "." + child; };

  const Dimension kv_heads{Axis::kv_heads, layer.kv_heads * head_dim};
  std::vector<StepWriter::Part> parts = {
      {in("q_proj"),
       {Axis::query_heads, layer.query_heads * head_dim * (spec.gates_attention ? 2 : 1)}}};
  if (!layer.kv_source) parts.push_back({in("k_proj"), kv_heads});
  if (!layer.kv_source && !layer.values_are_keys) parts.push_back({in("v_proj"), kv_heads});
  const std::vector<ValueId> projected = writer.projections(
      spec.names.fused_qkv.empty() ? "" : in(spec.names.fused_qkv), x, layer.qkv_bias, parts);

  // The keys are included unless an earlier layer supplies them. The RoPE nodes are kept adjacent,
  // so that a GPU can fuse them.
  std::vector<std::pair<std::string, ValueId>> turned = {{"q", projected.front()}};
  if (!layer.kv_source) turned.emplace_back("k", projected[1]);
  ValueId& queries = turned.front().second;
  if (spec.gates_attention)
    queries = writer.take(in("queries"), queries, {2 * head_dim, {0, head_dim}});
  ValueId values = projected.back();
  if (spec.norms_values && !layer.kv_source) {
    values = writer.map(step::Normalize{head_dim, spec.norm.epsilon}, in("v_norm"), {values});
  }
  for (auto& [name, value] : turned) {
    if (layer.qk_norm) value = writer.norm(in(name + "_norm"), value, {Axis::head_dim, head_dim});
  }
  for (auto& [name, value] : turned) {
    if (layer.rotary)
      value = writer.map(step::Rope{*layer.rotary, head_dim}, in(name + "_rotated"), {value});
  }

  std::vector<ParameterId> sinks;
  if (layer.sinks)
    sinks = {writer.binder().plain(in("sinks"), {{Axis::query_heads, layer.query_heads}})};
  if (!layer.kv_source) {
    cached[index] = {turned.back().second, values,
                     writer.add_state({layer.kv_heads, head_dim, layer.window,
                                       writer.binder().cache_rule(module, "k"),
                                       writer.binder().cache_rule(module, "v")})};
  }
  const KeysAndValues& used = cached.at(layer.kv_source.value_or(index));
  writer.model().states[used.state].is_shared = layer.kv_source.has_value();
  const ValueId attended =
      writer.add(step::Attention{used.state, layer.attention_scale, spec.attention_cap},
                 in("attended"), writer.width(queries), {queries, used.keys, used.values}, sinks);
  if (!spec.gates_attention) return attended;
  const ValueId gates =
      writer.take(in("gates"), projected.front(), {2 * head_dim, {head_dim, 2 * head_dim}});
  return writer.map(step::SigmoidGate{}, in("gated"), {gates, attended});
}

}  // namespace shardfit::mixer
