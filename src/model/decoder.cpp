#include "base/error.h"
#include "model/description.h"
#include "model/parameters.h"

namespace shardfit {
namespace {

constexpr const char* kHead = "lm_head";

/// Writes out the steps of the decoder that a spec describes.
class DecoderBuilder {
 public:
  DecoderBuilder(const Spec& spec, const Checkpoint& checkpoint)
      : spec_(spec), names_(spec.names), binder_(spec, checkpoint, model_.parameters) {}

  Description build(const Reporter& reporter) {
    const std::string embedding = names_.body + "." + names_.embedding;
    const auto [table, head] = binder_.embedding_and_head(embedding, kHead, reporter);
    model_.units.push_back({embedding});
    ValueId x = add_step(step::Embed{.scale = spec_.embedding_scale}, {}, {table},
                         {unit(), Rows::tokens, spec_.hidden});
    if (spec_.learned_positions) x = add_positions(x);
    for (size_t i = 0; i < spec_.layers.size(); ++i) {
      model_.units.push_back({fmt::format("{}.{}.{}", names_.body, names_.blocks, i)});
      x = block(x, spec_.layers[i], i + 1 == spec_.layers.size());
    }
    model_.units.push_back({names_.body + "." + names_.final_norm});
    x = norm(unit(), x, hidden());
    model_.units.push_back({kHead});
    x = add_step(step::Linear{}, {x}, {head}, {unit(), Rows::logits, spec_.vocabulary});
    if (spec_.logit_cap != 0) {
      elementwise(step::Activate{{Activation::Kind::soft_cap, spec_.logit_cap}}, in("capped"), {x});
    }

    model_.idle_modules = binder_.leftovers();
    model_.spec = spec_;
    return std::move(model_);
  }

 private:
  using Part = ParameterBinder::Part;

  ValueId add_positions(ValueId x) {
    model_.units.push_back({names_.body + "." + names_.positions});
    const ParameterId table =
        binder_.table(unit(), {{Axis::position, spec_.context_limit}, hidden()});
    model_.parameters[table].stays_exact = true;
    const ValueId positions = add_step(step::Embed{.by_position = true}, {}, {table},
                                       {unit(), Rows::tokens, spec_.hidden});
    return elementwise(step::Add{}, in("added"), {x, positions});
  }

  ValueId block(ValueId x, const LayerSpec& layer, bool is_last) {
    const Dimension queries{Axis::query_heads, layer.query_heads * spec_.head_dim};
    ValueId attended = attention(norm(in(names_.attention_norm), x, hidden()), layer, queries);
    if (is_last) {
      // Nothing later looks at other tokens, so only the wanted ones go on.
      attended = select(attended);
      x = select(x);
    }
    attended = linear(in_attention(names_.attention_output), attended,
                      shape(hidden(), queries, layer.output_bias));
    x = elementwise(step::Add{}, in("residual"),
                    {x, norm_if_any(names_.norm_after_attention, attended)});

    const std::string module = unit();
    const ValueId normed = norm(in(names_.mlp_norm), x, hidden());
    const ValueId change = layer.experts > 0
                               ? experts(normed, layer)
                               : norm_if_any(names_.norm_after_mlp, mlp(normed, layer));
    return elementwise(step::Add{}, module, {x, change});
  }

  ValueId attention(ValueId x, const LayerSpec& layer, Dimension queries) {
    const Dimension keys{Axis::kv_heads, layer.kv_heads * spec_.head_dim};
    std::vector<ValueId> qkv = projections(
        names_.fused_qkv.empty() ? "" : in_attention(names_.fused_qkv), x, layer.qkv_bias,
        {{in_attention("q_proj"), queries},
         {in_attention("k_proj"), keys},
         {in_attention("v_proj"), keys}});
    if (layer.qk_norm) {
      qkv[0] = norm(in_attention("q_norm"), qkv[0], {Axis::head_dim, spec_.head_dim});
      qkv[1] = norm(in_attention("k_norm"), qkv[1], {Axis::head_dim, spec_.head_dim});
    }
    if (layer.rotary) {
      qkv[0] = elementwise(step::Rope{*layer.rotary}, in_attention("q_rotated"), {qkv[0]});
      qkv[1] = elementwise(step::Rope{*layer.rotary}, in_attention("k_rotated"), {qkv[1]});
    }
    std::vector<ParameterId> sinks;
    if (layer.sinks)
      sinks = {binder_.plain(in_attention("sinks"), {{Axis::query_heads, layer.query_heads}})};
    const step::Attention kind{static_cast<int>(model_.states.size()), layer.attention_scale,
                               spec_.attention_cap};
    model_.states.push_back({layer.kv_heads, spec_.head_dim, layer.window,
                             binder_.cache_rule(in(names_.attention), "k"),
                             binder_.cache_rule(in(names_.attention), "v")});
    return add_step(kind, qkv, sinks, {in_attention("attended"), Rows::tokens, queries.size});
  }

  ValueId mlp(ValueId x, const LayerSpec& layer) {
    const Dimension ffn{Axis::ffn, layer.ffn};
    if (spec_.gate == Epilogue::none) {
      x = linear(in_mlp(names_.up), x, shape(ffn, hidden(), layer.mlp_bias));
      x = elementwise(step::Activate{{Activation::Kind::gelu}}, in_mlp("activated"), {x});
    } else {
      const std::vector<ValueId> gate_and_up =
          projections(names_.fused_gate_up.empty() ? "" : in_mlp(names_.fused_gate_up), x,
                      layer.mlp_bias, {{in_mlp("gate_proj"), ffn}, {in_mlp(names_.up), ffn}});
      x = elementwise(step::Gate{spec_.gate}, in_mlp("gated"), gate_and_up);
    }
    return linear(in_mlp(names_.down), x, shape(hidden(), ffn, layer.mlp_bias));
  }

  /// Ends the block's unit with the router, and begins that of the experts.
  ValueId experts(ValueId x, const LayerSpec& layer) {
    const Rows rows = model_.values[x].rows;
    const int64_t chosen = spec_.routing.chosen;
    const std::string router = in_mlp(names_.router);
    const ValueId scores = linear(
        router, x,
        {{Axis::expert, layer.experts}, hidden(), layer.mlp_bias, LinearShape::Class::router});
    model_.parameters[model_.units.back().steps.back().parameters.front()].stays_exact = true;
    const ValueId choices =
        add_step(step::Route{spec_.routing}, {scores}, {}, {in_mlp("choices"), rows, 2 * chosen});
    model_.units.back().children = {in(names_.attention), in(names_.attention_norm),
                                    in(names_.mlp_norm), router};
    if (!names_.norm_after_attention.empty())
      model_.units.back().children.push_back(in(names_.norm_after_attention));

    model_.units.push_back({in_mlp("experts")});
    step::Experts kind{.gating = spec_.gating};
    std::vector<ParameterId> parameters;
    for (const LinearParameters& projection : binder_.experts(unit(), layer)) {
      kind.projections.push_back({projection.weight, projection.bias});
      for (const ParameterId id : projection.ids()) parameters.push_back(id);
    }
    const ValueId each =
        add_step(kind, {x, choices}, parameters, {in("each"), rows, chosen * spec_.hidden});
    return add_step(step::Mix{}, {each, choices}, {}, {unit(), rows, spec_.hidden});
  }

  /// Products of one input, whose weights lie in the module `fused` if that is not empty.
  std::vector<ValueId> projections(const std::string& fused, ValueId x, bool bias,
                                   const std::vector<Part>& parts) {
    std::vector<LinearParameters> parameters;
    if (fused.empty()) {
      for (const Part& part : parts)
        parameters.push_back(binder_.linear(part.module, shape(part.outputs, hidden(), bias)));
    } else {
      Dimension all{parts.front().outputs.axis};
      for (const Part& part : parts) all.size += part.outputs.size;
      parameters = binder_.fused(fused, shape(all, hidden(), bias), parts);
    }
    std::vector<ValueId> outputs;
    outputs.reserve(parts.size());
    for (size_t i = 0; i < parts.size(); ++i)
      outputs.push_back(product(parts[i].module, x, parameters[i]));
    return outputs;
  }

  ValueId linear(const std::string& module, ValueId x, const LinearShape& expected) {
    return product(module, x, binder_.linear(module, expected));
  }

  ValueId product(const std::string& module, ValueId x, const LinearParameters& parameters) {
    return add_step(
        step::Linear{}, {x}, parameters.ids(),
        {module, model_.values[x].rows, model_.parameters[parameters.weight].matrix.rows});
  }

  ValueId norm(const std::string& module, ValueId x, Dimension over) {
    std::vector<ParameterId> parameters = {binder_.plain(module + ".weight", {over})};
    if (spec_.norm.centred) parameters.push_back(binder_.plain(module + ".bias", {over}));
    return elementwise(step::Norm{spec_.norm}, module, {x}, parameters);
  }

  ValueId norm_if_any(const std::string& child, ValueId x) {
    return child.empty() ? x : norm(in(child), x, hidden());
  }

  ValueId select(ValueId x) {
    const Value& all = model_.values[x];
    return add_step(step::Select{}, {x}, {}, {all.name + ".selected", Rows::outputs, all.width});
  }

  ValueId elementwise(const step::Kind& kind, const std::string& name,
                      const std::vector<ValueId>& inputs,
                      const std::vector<ParameterId>& parameters = {}) {
    const Value& like = model_.values[inputs.front()];
    return add_step(kind, inputs, parameters, {name, like.rows, like.width});
  }

  ValueId add_step(const step::Kind& kind, const std::vector<ValueId>& inputs,
                   const std::vector<ParameterId>& parameters, Value output) {
    const auto id = static_cast<ValueId>(model_.values.size());
    model_.values.push_back(std::move(output));
    model_.units.back().steps.push_back({kind, inputs, parameters, id});
    return id;
  }

  LinearShape shape(Dimension outputs, Dimension inputs, bool bias) const {
    return {outputs, inputs, bias,
            spec_.conv1d ? LinearShape::Class::conv1d : LinearShape::Class::linear};
  }
  Dimension hidden() const { return {Axis::hidden, spec_.hidden}; }
  std::string unit() const { return model_.units.back().module; }
  std::string in(const std::string& child) const { return unit() + "." + child; }
  std::string in_attention(const std::string& child) const {
    return in(names_.attention + "." + child);
  }
  std::string in_mlp(const std::string& child) const { return in("mlp." + child); }

  const Spec& spec_;
  const ModuleNames& names_;
  Description model_;
  ParameterBinder binder_;
};

}  // namespace

Description describe(const Spec& spec, const Checkpoint& checkpoint, const Reporter& reporter) {
  return DecoderBuilder(spec, checkpoint).build(reporter);
}

}  // namespace shardfit
