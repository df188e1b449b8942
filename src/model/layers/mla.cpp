// Builds multi-head latent attention (MLA), as in DeepSeek-V3.

#include "model/layers/sublayers.h"

namespace shardfit {
namespace {

// transformers gives the two inner norms the default epsilon, whatever the config says.
constexpr NormParams kMlaNorm{.epsilon = 1e-6F};

ActivationId project_queries(GraphBuilder& builder, const std::string& module, ActivationId x,
                             const LayerConfig& layer, const MlaConfig& mla) {
  const Dimension heads{Axis::query_heads, layer.query_heads * (mla.nope_dim + layer.head_dim)};
  if (mla.query_rank == 0) return builder.linear(module + ".q_proj", x, heads, builder.hidden());
  const Dimension rank{Axis::other, mla.query_rank};
  x = builder.linear(module + ".q_a_proj", x, rank, builder.hidden(), layer.qkv_bias);
  x = builder.norm(module + ".q_a_layernorm", x, rank, kMlaNorm);
  return builder.linear(module + ".q_b_proj", x, heads, rank);
}

int add_mla_state(GraphBuilder& builder, const std::string& module, int64_t rank,
                  int64_t rope_dim) {
  LayerState state{.heads = 1, .head_dim = rank + rope_dim, .latent_dim = rank};
  state.key_quant = builder.binder().kv_cache_rule(module, "k");
  state.value_quant = builder.binder().kv_cache_rule(module, "v");
  if (state.key_quant)
    state.key_quant->format.unsupported_reason = "config.json asks for a quantized MLA KV cache";
  return builder.graph().add_state(std::move(state));
}

}  // namespace

// Weight absorption: keys and values are never expanded. The key half of `kv_b_proj` maps the
// queries into the latent space, where all heads attend to one cache. The value half maps the
// results back.
ActivationId mla_attention(GraphBuilder& builder, const std::string& module, ActivationId x,
                           const LayerConfig& layer) {
  const MlaConfig& mla = builder.config().mla.value();
  const auto in = [&](const char* child) { return module + "." + child; };
  const int64_t heads = layer.query_heads;
  const int64_t rope_dim = layer.head_dim;
  const Dimension rank{Axis::other, mla.kv_rank};

  // All matmuls on `x` come first, so that they can share the preparation of their input.
  const std::vector<ActivationId> compressed =
      builder.projections(in("kv_a_proj_with_mqa"), x, layer.qkv_bias,
                          {{in("kv_a_proj_with_mqa.latent"), rank},
                           {in("kv_a_proj_with_mqa.rotated"), {Axis::other, rope_dim}}});
  const ActivationId expanded = project_queries(builder, module, x, layer, mla);
  const ActivationId normed = builder.norm(in("kv_a_layernorm"), compressed[0], rank, kMlaNorm);

  const int64_t period = mla.nope_dim + mla.value_dim;
  const ParameterId kv_b_proj =
      builder.binder().linear(in("kv_b_proj"), {{Axis::query_heads, heads * period}, rank}).weight;
  const int64_t key_dim = mla.nope_dim + rope_dim;
  const ActivationId q_nope =
      builder.slice(in("q_unrotated"), expanded, {key_dim, {0, mla.nope_dim}});
  const ActivationId absorbed =
      builder.add(node::PerHeadMatmul{{period, {0, mla.nope_dim}, true}}, in("q_latent"),
                  heads * mla.kv_rank, {normed, q_nope}, {kv_b_proj});

  const auto append_rope_part = [&](const std::string& name, ActivationId first, ActivationId from,
                                    int64_t each) {
    ActivationId rope_part =
        builder.slice(name + "_pairs", from, {each, {each - rope_dim, each}, mla.interleaved});
    rope_part = builder.add_same_width(node::Rope{0, rope_dim}, name + "_rotated", {rope_part});
    return builder.add(node::Concat{{mla.kv_rank, rope_dim}}, name + "_joined",
                       builder.width(first) + builder.width(rope_part), {first, rope_part});
  };
  const ActivationId queries = append_rope_part(in("q"), absorbed, expanded, key_dim);
  const ActivationId keys = append_rope_part(in("k"), normed, compressed[1], rope_dim);
  const node::Attention kind{add_mla_state(builder, module, mla.kv_rank, rope_dim),
                             layer.attention_scale};
  const ActivationId attended =
      builder.add(kind, in("attended_latent"), heads * mla.kv_rank, {queries, keys});
  return builder.add(node::PerHeadMatmul{{period, {mla.nope_dim, period}}}, in("attended"),
                     heads * mla.value_dim, {attended}, {kv_b_proj});
}

}  // namespace shardfit
