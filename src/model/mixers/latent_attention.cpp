// Builds multi-head latent attention (MLA), as in DeepSeek-V3.

#include "model/mixers.h"

namespace shardfit::mixer {
namespace {

// transformers gives the two inner norms the default epsilon, whatever the config says.
constexpr NormParams kLatentNorm{.epsilon = 1e-6F};

ValueId expanded_queries(StepWriter& writer, const std::string& module, ValueId x,
                         const LayerSpec& layer, const LatentSpec& latent) {
  const Dimension heads{Axis::query_heads, layer.query_heads * (latent.unrotated + layer.head_dim)};
  if (latent.query_rank == 0) return writer.linear(module + ".q_proj", x, heads, writer.hidden());
  const Dimension rank{Axis::other, latent.query_rank};
  return writer.linear(module + ".q_b_proj",
                       writer.norm(module + ".q_a_layernorm", x, rank, kLatentNorm), heads, rank);
}

int add_latent_state(StepWriter& writer, const std::string& module, int64_t rank, int64_t rotated) {
  LayerState state{1,
                   rank + rotated,
                   0,
                   writer.binder().cache_rule(module, "k"),
                   writer.binder().cache_rule(module, "v"),
                   rank};
  if (state.keys)
    state.keys->format.unsupported_reason =
        "config.json asks for a rounded cache of latent attention";
  return writer.add_state(std::move(state));
}

}  // namespace

// Weight absorption: keys and values are never expanded. The key half of `kv_b_proj` maps the
// queries into the latent space, where all heads attend to one cache. The value half maps the
// results back.
ValueId latent_attention(StepWriter& writer, const std::string& module, ValueId x,
                         const LayerSpec& layer) {
  const LatentSpec& latent = writer.spec().latent.value();
  const auto in = [&](const char* child) { return module + "." + child; };
  const int64_t heads = layer.query_heads;
  const int64_t rotated = layer.head_dim;
  const Dimension rank{Axis::other, latent.rank};

  // All matmuls on `x` come first, so that they can share the preparation of their input.
  const std::vector<ValueId> compressed =
      writer.projections(in("kv_a_proj_with_mqa"), x, layer.qkv_bias,
                         {{in("kv_a_proj_with_mqa.latent"), rank},
                          {in("kv_a_proj_with_mqa.rotated"), {Axis::other, rotated}}});
  if (latent.query_rank > 0) {
    x = writer.linear(in("q_a_proj"), x, {Axis::other, latent.query_rank}, writer.hidden(),
                      layer.qkv_bias);
  }
  const ValueId expanded = expanded_queries(writer, module, x, layer, latent);
  const ValueId normed = writer.norm(in("kv_a_layernorm"), compressed[0], rank, kLatentNorm);

  const int64_t period = latent.unrotated + latent.value_dim;
  const ParameterId expansion =
      writer.binder().linear(in("kv_b_proj"), {{Axis::query_heads, heads * period}, rank}).weight;
  const int64_t key_dim = latent.unrotated + rotated;
  const ValueId unrotated =
      writer.take(in("q_unrotated"), expanded, {key_dim, {0, latent.unrotated}});
  const ValueId absorbed =
      writer.add(step::HeadProduct{{period, {0, latent.unrotated}, true}}, in("q_latent"),
                 heads * latent.rank, {normed, unrotated}, {expansion});

  const auto with_rotated = [&](const std::string& name, ValueId first, ValueId from,
                                int64_t each) {
    ValueId turned =
        writer.take(name + "_pairs", from, {each, {each - rotated, each}, latent.interleaved});
    turned = writer.map(step::Rope{0, rotated}, name + "_rotated", {turned});
    return writer.add(step::Join{{latent.rank, rotated}}, name + "_joined",
                      writer.width(first) + writer.width(turned), {first, turned});
  };
  const ValueId queries = with_rotated(in("q"), absorbed, expanded, key_dim);
  const ValueId keys = with_rotated(in("k"), normed, compressed[1], rotated);
  const step::Attention kind{add_latent_state(writer, module, latent.rank, rotated),
                             layer.attention_scale};
  const ValueId attended =
      writer.add(kind, in("attended_latent"), heads * latent.rank, {queries, keys});
  return writer.add(step::HeadProduct{{period, {latent.unrotated, period}}}, in("attended"),
                    heads * latent.value_dim, {attended}, {expansion});
}

}  // namespace shardfit::mixer
