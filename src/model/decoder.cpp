// Builds the graph of a whole decoder from a `ModelConfig`: embedding, blocks, final norm and LM
// head.

#include <cmath>
#include <numbers>

#include "base/error.h"
#include "checkpoint/tensor_roles.h"
#include "model/feed_forward.h"
#include "model/flow.h"
#include "model/mixers.h"

namespace shardfit {
namespace {

constexpr const char* kHead = "lm_head";

class DecoderBuilder {
 public:
  DecoderBuilder(const Spec& spec, const Checkpoint& checkpoint)
      : spec_(spec), names_(spec.names), model_{spec}, writer_(model_, checkpoint) {}

  Description build(const Reporter& reporter) {
    const std::string embedding = begin(names_.embedding);
    const auto [table, head] = writer_.binder().embedding_and_head(embedding, kHead, reporter);
    ValueId x = writer_.add(step::Embed{.scale = spec_.embedding_scale}, embedding, spec_.hidden,
                            {}, {table});
    if (spec_.learned_positions) x = add_positions(x);
    if (spec_.per_layer_width > 0) per_layer_inputs_ = per_layer_inputs(x);
    for (int index = 0; index < std::ssize(spec_.layers); ++index) x = block(x, index);
    x = writer_.norm(begin(names_.final_norm), x);
    model_.units.push_back({kHead});
    x = writer_.add(step::Linear{}, kHead, spec_.vocabulary, {x}, {head});
    model_.values[x].rows = RowKind::logits;
    if (spec_.logit_cap != 0) {
      writer_.map(step::Activate{{UnaryOp::Kind::soft_cap, spec_.logit_cap}},
                  fmt::format("{}.capped", kHead), {x});
    }

    model_.idle_modules = writer_.binder().leftovers();
    return std::move(model_);
  }

 private:
  /// Starts the unit for a child of the base model, and returns the child's full name.
  std::string begin(const std::string& child, bool feeds_blocks = false) {
    model_.units.push_back({.module = names_.body + "." + child, .feeds_blocks = feeds_blocks});
    return model_.units.back().module;
  }

  ValueId add_positions(ValueId x) {
    const std::string module = begin(names_.positions);
    const ParameterId table =
        writer_.binder().table(module, {{Axis::position, spec_.context_limit}, writer_.hidden()});
    model_.parameters[table].stays_exact = true;
    const ValueId positions =
        writer_.add(step::Embed{.by_position = true}, module, spec_.hidden, {}, {table});
    return writer_.map(step::Add{}, module + ".added", {x, positions});
  }

  /// Returns the per-layer inputs (Gemma 4) of all layers, side by side.
  ValueId per_layer_inputs(ValueId x) {
    const Dimension each{Axis::other, spec_.per_layer_width};
    const Dimension all{Axis::other, std::ssize(spec_.layers) * each.size};
    std::string module = begin("embed_tokens_per_layer");
    const ValueId looked_up = writer_.add(
        step::Embed{.scale = std::sqrt(static_cast<float>(each.size))}, module, all.size, {},
        {writer_.binder().table(module, {{Axis::vocabulary, spec_.per_layer_vocabulary}, all})});
    x = writer_.linear(begin("per_layer_model_projection", true), x, all, writer_.hidden());
    x = writer_.scale(x, 1 / std::sqrt(static_cast<float>(spec_.hidden)));
    module = begin("per_layer_projection_norm", true);
    x = writer_.map(step::Add{}, module + ".added", {looked_up, writer_.norm(module, x, each)});
    return writer_.scale(x, std::numbers::sqrt2_v<float> / 2);
  }

  ValueId block(ValueId x, int index) {
    const LayerSpec& layer = spec_.layers[index];
    const std::string module = begin(fmt::format("{}.{}", names_.blocks, index));
    const auto in = [&](const std::string& child) { return module + "." + child; };
    const std::string mixer = in(layer.is_delta_net ? "linear_attn" : names_.attention);

    const ValueId normed = writer_.norm(in(names_.attention_norm), x);
    ValueId change = layer.is_delta_net ? mixer::delta_net(writer_, mixer, normed)
                     : spec_.latent     ? mixer::latent_attention(writer_, mixer, normed, layer)
                                        : mixer::attention(writer_, mixer, normed, index, cached_);
    if (index + 1 == std::ssize(spec_.layers)) {
      // No later node looks at other tokens, so only the tokens whose logits are wanted go on.
      change = writer_.select(change);
      x = writer_.select(x);
    }
    change = writer_.linear(
        mixer + "." + (layer.is_delta_net ? "out_proj" : names_.attention_output), change,
        writer_.hidden(), {Axis::query_heads, writer_.width(change)}, layer.output_bias);
    if (!names_.norm_after_attention.empty())
      change = writer_.norm(in(names_.norm_after_attention), change);
    x = feed_forward(writer_, module, writer_.map(step::Add{}, in("residual"), {x, change}), layer);

    if (spec_.per_layer_width > 0) x = add_own_input(module, x, index);
    if (spec_.scales_layers) {
      x = writer_.map(step::Scale{}, module, {x},
                      {writer_.buffer(in("layer_scalar"), {Axis::other, 1})});
    }
    model_.values[x].name = module;
    if (layer.experts > 0) list_children(mixer);
    return x;
  }

  ValueId add_own_input(const std::string& module, ValueId x, int index) {
    const Dimension each{Axis::other, spec_.per_layer_width};
    ValueId own =
        writer_.take(module + ".per_layer_input", per_layer_inputs_,
                     {writer_.width(per_layer_inputs_), Range{index, index + 1}.scaled(each.size)});
    if (model_.values[x].rows == RowKind::outputs) own = writer_.select(own);
    const ValueId gates =
        writer_.linear(module + ".per_layer_input_gate", x, each, writer_.hidden());
    ValueId change =
        writer_.map(step::Gate{spec_.gate}, module + ".per_layer_input.gated", {gates, own});
    change = writer_.linear(module + ".per_layer_projection", change, writer_.hidden(), each);
    return writer_.map(step::Add{}, module + ".with_input",
                       {x, writer_.norm(module + ".post_per_layer_input_norm", change)});
  }

  /// Sets `children` for the block whose experts are the last unit. The children are the largest
  /// modules that do not contain the experts.
  void list_children(const std::string& mixer) {
    const Unit& experts = model_.units.back();
    Unit& unit = model_.units.end()[-2];
    unit.children = {mixer};  // Saved plans list the mixer first.
    for (const auto steps : {stored_steps(unit), steps_after_experts(experts)}) {
      for (const ParameterId id : parameters_of(steps)) {
        std::string_view child = model_.parameters[id].name;
        while (!experts.module.starts_with(std::string(parent_of(child)) + "."))
          child = parent_of(child);
        if (std::ranges::count(unit.children, child) == 0) unit.children.emplace_back(child);
      }
    }
  }

  const Spec& spec_;
  const ModuleNames& names_;
  Description model_;
  StepWriter writer_;
  ValueId per_layer_inputs_ = 0;
  std::map<int, mixer::KeysAndValues> cached_;
};

}  // namespace

Description describe(const Spec& spec, const Checkpoint& checkpoint, const Reporter& reporter) {
  return DecoderBuilder(spec, checkpoint).build(reporter);
}

}  // namespace shardfit
