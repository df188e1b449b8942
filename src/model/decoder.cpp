#include <cmath>

#include "base/error.h"
#include "model/description.h"
#include "model/parameters.h"

namespace shardfit {
namespace {

constexpr const char* kEmbeddingWeight = "model.embed_tokens.weight";
constexpr const char* kHeadWeight = "lm_head.weight";

/// Writes out the steps of the decoder that a spec describes.
class DecoderBuilder {
 public:
  DecoderBuilder(const Spec& spec, const Checkpoint& checkpoint)
      : spec_(spec), binder_(checkpoint, spec.quantization, model_.parameters) {}

  Description build(const Reporter& reporter) {
    const auto [table, head] = bind_embedding_and_head(reporter);
    model_.units.push_back({"model.embed_tokens"});
    ValueId x = add_step(step::Embed{}, {}, {table}, {unit(), Rows::tokens, spec_.hidden});
    for (size_t i = 0; i < spec_.layers.size(); ++i) {
      model_.units.push_back({fmt::format("model.layers.{}", i)});
      x = block(x, spec_.layers[i], i + 1 == spec_.layers.size());
    }
    model_.units.push_back({"model.norm"});
    x = norm(unit(), x, hidden());
    model_.units.push_back({"lm_head"});
    binder_.bind_input(unit(), head);
    add_step(step::Linear{}, {x}, {head}, {unit(), Rows::logits, spec_.vocabulary});

    binder_.check_all_used(spec_.family);
    model_.spec = spec_;
    return std::move(model_);
  }

 private:
  std::pair<ParameterId, ParameterId> bind_embedding_and_head(const Reporter& reporter) {
    const std::vector<Dimension> shape = {{Axis::vocabulary, spec_.vocabulary}, hidden()};
    if (spec_.tied && !binder_.has(kEmbeddingWeight) && binder_.has(kHeadWeight)) {
      const ParameterId head = binder_.bind(kHeadWeight, shape, "Linear");
      return {head, head};
    }
    const ParameterId table = binder_.bind(kEmbeddingWeight, shape, "Embedding");
    if (spec_.tied) {
      if (!binder_.has(kHeadWeight) || binder_.skip_copy(kHeadWeight, model_.parameters[table])) {
        return {table, table};
      }
      reporter.warn(fmt::format("config.json ties {} to {}, but they differ: both are used",
                                kHeadWeight, kEmbeddingWeight));
    }
    return {table, binder_.bind(kHeadWeight, shape, "Linear")};
  }

  ValueId block(ValueId x, const LayerSpec& layer, bool is_last) {
    const Dimension queries{Axis::query_heads, layer.query_heads * spec_.head_dim};
    const Dimension ffn{Axis::ffn, layer.ffn};
    ValueId attended = attention(norm(in("input_layernorm"), x, hidden()), layer, queries);
    if (is_last) {
      // Nothing later looks at other tokens, so only the wanted ones go on.
      attended = select(attended);
      x = select(x);
    }
    attended = linear(in("self_attn.o_proj"), attended, hidden(), queries, layer.output_bias);
    x = elementwise(step::Add{}, in("residual"), {x, attended});

    const ValueId normed = norm(in("post_attention_layernorm"), x, hidden());
    const ValueId gate = linear(in("mlp.gate_proj"), normed, ffn, hidden(), layer.mlp_bias);
    const ValueId up = linear(in("mlp.up_proj"), normed, ffn, hidden(), layer.mlp_bias);
    const ValueId gated = elementwise(step::SiluGate{}, in("mlp.gated"), {gate, up});
    const ValueId down = linear(in("mlp.down_proj"), gated, hidden(), ffn, layer.mlp_bias);
    return elementwise(step::Add{}, unit(), {x, down});
  }

  ValueId attention(ValueId x, const LayerSpec& layer, Dimension queries) {
    const Dimension keys{Axis::kv_heads, layer.kv_heads * spec_.head_dim};
    ValueId q = linear(in("self_attn.q_proj"), x, queries, hidden(), layer.qkv_bias);
    ValueId k = linear(in("self_attn.k_proj"), x, keys, hidden(), layer.qkv_bias);
    const ValueId v = linear(in("self_attn.v_proj"), x, keys, hidden(), layer.qkv_bias);
    if (layer.qk_norm) {
      q = norm(in("self_attn.q_norm"), q, {Axis::head_dim, spec_.head_dim});
      k = norm(in("self_attn.k_norm"), k, {Axis::head_dim, spec_.head_dim});
    }
    q = elementwise(step::Rope{}, in("self_attn.q_rotated"), {q});
    k = elementwise(step::Rope{}, in("self_attn.k_rotated"), {k});
    const step::Attention kind{static_cast<int>(model_.states.size()),
                               1 / std::sqrt(static_cast<float>(spec_.head_dim))};
    model_.states.push_back({layer.kv_heads, spec_.head_dim, layer.window,
                             binder_.bind_cache(in("self_attn"), "k"),
                             binder_.bind_cache(in("self_attn"), "v")});
    return add_step(kind, {q, k, v}, {}, {in("self_attn.attended"), Rows::tokens, queries.size});
  }

  ValueId linear(const std::string& module, ValueId x, Dimension out, Dimension input, bool bias) {
    std::vector<ParameterId> parameters = {
        binder_.bind(module + ".weight", {out, input}, "Linear")};
    if (bias || binder_.has_added_bias(module)) {
      parameters.push_back(binder_.bind(module + ".bias", {out}));
    }
    binder_.bind_input(module, parameters.front());
    return add_step(step::Linear{}, {x}, parameters, {module, model_.values[x].rows, out.size});
  }

  ValueId norm(const std::string& module, ValueId x, Dimension over) {
    return elementwise(step::Norm{spec_.norm_epsilon}, module, {x},
                       {binder_.bind(module + ".weight", {over})});
  }

  ValueId select(ValueId x) {
    const Value& all = model_.values[x];
    return add_step(step::Select{}, {x}, {}, {all.name + ".selected", Rows::outputs, all.width});
  }

  ValueId elementwise(step::Kind kind, const std::string& name, const std::vector<ValueId>& inputs,
                      const std::vector<ParameterId>& parameters = {}) {
    const Value& like = model_.values[inputs.front()];
    return add_step(kind, inputs, parameters, {name, like.rows, like.width});
  }

  ValueId add_step(step::Kind kind, const std::vector<ValueId>& inputs,
                   const std::vector<ParameterId>& parameters, Value output) {
    const auto id = static_cast<ValueId>(model_.values.size());
    model_.values.push_back(std::move(output));
    model_.units.back().steps.push_back({kind, inputs, parameters, id});
    return id;
  }

  Dimension hidden() const { return {Axis::hidden, spec_.hidden}; }
  std::string unit() const { return model_.units.back().module; }
  std::string in(const char* child) const { return unit() + "." + child; }

  const Spec& spec_;
  Description model_;
  ParameterBinder binder_;
};

}  // namespace

Description describe(const Spec& spec, const Checkpoint& checkpoint, const Reporter& reporter) {
  return DecoderBuilder(spec, checkpoint).build(reporter);
}

}  // namespace shardfit
