// Builds the graph of a whole decoder from a `ModelConfig`: embedding, blocks, final norm and LM
// head. An MTP head is a decoder of one block.

#include <cmath>
#include <numbers>

#include "base/error.h"
#include "checkpoint/tensor_roles.h"
#include "model/graph/dataflow.h"
#include "model/layers/sublayers.h"

namespace shardfit {
namespace {

class DecoderBuilder {
 public:
  DecoderBuilder(const ModelConfig& config, const Checkpoint& checkpoint)
      : config_(config), names_(config.names), graph_{config}, builder_(graph_, checkpoint) {}

  Graph build(const Reporter& reporter) {
    ActivationId x = add_embedding(reporter);
    if (config_.learned_positions) x = add_positions(x);
    if (config_.per_layer_width > 0) per_layer_inputs_ = per_layer_inputs(x);
    for (int index = 0; index < std::ssize(config_.layers); ++index)
      x = add_block(x, index, begin_unit(fmt::format("{}.{}", names_.blocks, index)));
    add_lm_head(builder_.norm(begin_unit(names_.final_norm), x));
    graph_.unused_modules = builder_.binder().unused_modules();
    return std::move(graph_);
  }

  Graph build_mtp_head(const std::string& head) {
    const MtpNames& names = config_.mtp.value();
    const auto in = [&](const std::string& child) {
      return child.empty() ? head : head + "." + child;
    };
    const auto begin_child = [&](const std::string& child) {
      graph_.units.push_back({.module = in(child), .precedes_blocks = child == names.projection});
      return in(child);
    };
    graph_.inputs = {static_cast<ActivationId>(graph_.activations.size())};
    graph_.activations.push_back({in("hidden_state"), RowKind::tokens, config_.hidden});

    const ActivationId embedded = add_embedding({});
    const std::string projection = begin_child(names.projection);
    ActivationId x = builder_.add(node::Concat{{config_.hidden, config_.hidden}}, in("joined"),
                                  2 * config_.hidden,
                                  {builder_.norm(in(names.embedding_norm), embedded),
                                   builder_.norm(in(names.hidden_norm), graph_.inputs.front())});
    x = builder_.linear(projection, x, builder_.hidden(), {Axis::other, 2 * config_.hidden});
    x = add_block(x, 0, begin_child(names.block));
    add_lm_head(builder_.norm(begin_child(names.final_norm), x));
    return std::move(graph_);
  }

 private:
  ActivationId add_embedding(const Reporter& reporter) {
    const std::string module = begin_unit(names_.embedding);
    const auto [weight, lm_head_weight] =
        builder_.binder().embedding_and_lm_head(module, ModuleNames::kLmHead, reporter);
    lm_head_weight_ = lm_head_weight;
    return builder_.add(node::Embedding{.scale = config_.embedding_scale}, module, config_.hidden,
                        {}, {weight});
  }

  void add_lm_head(ActivationId x) {
    const std::string module = ModuleNames::kLmHead;
    graph_.units.push_back({module});
    x = builder_.add(node::Linear{}, module, config_.vocabulary, {x}, {lm_head_weight_});
    graph_.activations[x].rows = RowKind::logits;
    if (config_.logit_cap == 0) return;
    builder_.add_same_width(node::Unary{{UnaryOp::Kind::soft_cap, config_.logit_cap}},
                            module + ".capped", {x});
  }

  /// Starts the unit for a child of the base model, and returns the child's full name.
  std::string begin_unit(const std::string& child, bool precedes_blocks = false) {
    graph_.units.push_back(
        {.module = names_.base_model + "." + child, .precedes_blocks = precedes_blocks});
    return graph_.units.back().module;
  }

  ActivationId add_positions(ActivationId x) {
    const std::string module = begin_unit(names_.positions);
    const ParameterId embedding_weight = builder_.binder().embedding_weight(
        module, {{Axis::position, config_.context_limit}, builder_.hidden()});
    graph_.parameters[embedding_weight].never_quantized = true;
    const ActivationId positions = builder_.add(node::Embedding{.by_position = true}, module,
                                                config_.hidden, {}, {embedding_weight});
    return builder_.sum(module + ".added", {x, positions});
  }

  /// Returns the per-layer inputs (Gemma 4) of all layers, side by side.
  ActivationId per_layer_inputs(ActivationId x) {
    const Dimension each{Axis::other, config_.per_layer_width};
    const Dimension all{Axis::other, std::ssize(config_.layers) * each.size};
    std::string module = begin_unit("embed_tokens_per_layer");
    const ActivationId looked_up = builder_.add(
        node::Embedding{.scale = std::sqrt(static_cast<float>(each.size))}, module, all.size, {},
        {builder_.binder().embedding_weight(
            module, {{Axis::vocabulary, config_.per_layer_vocabulary}, all})});
    x = builder_.linear(begin_unit("per_layer_model_projection", true), x, all, builder_.hidden());
    x = builder_.scale(x, 1 / std::sqrt(static_cast<float>(config_.hidden)));
    module = begin_unit("per_layer_projection_norm", true);
    x = builder_.sum(module + ".added", {looked_up, builder_.norm(module, x, each)});
    return builder_.scale(x, std::numbers::sqrt2_v<float> / 2);
  }

  /// The block that is being built.
  struct Block {
    int index = 0;
    std::string module;
    ActivationId input = 0;     ///< What the next sublayer reads.
    ActivationId residual = 0;  ///< What the next sublayer's output is added to.
    std::string mixer;          ///< The module of the attention or the delta-net.

    std::string child(const std::string& name) const { return module + "." + name; }
  };

  ActivationId add_block(ActivationId x, int index, const std::string& module) {
    const LayerConfig& layer = config_.layers[index];
    Block block{index, module, x, x};
    for (const Sublayer sublayer : layer.sublayers) {
      switch (sublayer) {
        case Sublayer::attention:
        case Sublayer::delta_net:
          add_mixer(block, sublayer == Sublayer::delta_net);
          break;
        case Sublayer::feed_forward:
          block.residual = feed_forward(builder_, block.module, block.input, block.residual, layer);
          break;
        case Sublayer::per_layer_input:
          add_per_layer_input(block);
          break;
      }
      if (!config_.parallel_residual) block.input = block.residual;
    }
    x = block.residual;
    if (config_.has_layer_scalar) {
      x = builder_.add_same_width(node::Scale{}, block.module, {x},
                                  {builder_.buffer(block.child("layer_scalar"), {Axis::other, 1})});
    }
    graph_.activations[x].name = block.module;
    if (layer.experts > 0) list_children(block.mixer);
    return x;
  }

  void add_mixer(Block& block, bool is_delta_net) {
    const LayerConfig& layer = config_.layers[block.index];
    block.mixer = block.child(is_delta_net ? "linear_attn" : names_.attention);
    const ActivationId x = builder_.norm(block.child(names_.attention_norm), block.input);
    ActivationId branch = is_delta_net ? gated_delta_net(builder_, block.mixer, x)
                          : config_.mla
                              ? mla_attention(builder_, block.mixer, x, layer)
                              : softmax_attention(builder_, block.mixer, x, block.index, cached_);
    if (block.index + 1 == std::ssize(config_.layers)) {
      // No later node looks at other tokens, so only the tokens whose logits are wanted go on.
      branch = builder_.gather_rows(branch);
      const bool reads_residual = block.input == block.residual;
      block.residual = builder_.gather_rows(block.residual);
      block.input = reads_residual ? block.residual : builder_.gather_rows(block.input);
    }
    const std::string projection = is_delta_net ? "out_proj" : names_.attention_output;
    branch = builder_.linear(block.mixer + "." + projection, branch, builder_.hidden(),
                             {Axis::query_heads, builder_.width(branch)}, layer.output_bias);
    if (!names_.norm_after_attention.empty())
      branch = builder_.norm(block.child(names_.norm_after_attention), branch);
    block.residual = builder_.sum(block.child("residual"), {block.residual, branch});
  }

  void add_per_layer_input(Block& block) {
    const Dimension each{Axis::other, config_.per_layer_width};
    ActivationId layer_input = builder_.slice(
        block.child("per_layer_input"), per_layer_inputs_,
        {builder_.width(per_layer_inputs_), Range{block.index, block.index + 1}.scaled(each.size)});
    if (graph_.activations[block.input].rows == RowKind::outputs)
      layer_input = builder_.gather_rows(layer_input);
    const ActivationId gates =
        builder_.linear(block.child("per_layer_input_gate"), block.input, each, builder_.hidden());
    ActivationId branch = builder_.add_same_width(
        node::Gate{config_.gate}, block.child("per_layer_input.gated"), {gates, layer_input});
    branch = builder_.linear(block.child("per_layer_projection"), branch, builder_.hidden(), each);
    branch = builder_.norm(block.child("post_per_layer_input_norm"), branch);
    block.residual = builder_.sum(block.child("with_input"), {block.residual, branch});
  }

  /// Sets `children` for the block whose experts are the last unit. The children are the largest
  /// modules that do not contain the experts.
  void list_children(const std::string& mixer) {
    const PlacementUnit& experts = graph_.units.back();
    PlacementUnit& unit = graph_.units.end()[-2];
    unit.children = {mixer};  // Saved plans list the mixer first.
    for (const auto nodes : {stored_nodes(unit), nodes_after_experts(experts)}) {
      for (const ParameterId id : parameters_of(nodes)) {
        std::string_view child = graph_.parameters[id].name;
        while (!experts.module.starts_with(std::string(parent_of(child)) + "."))
          child = parent_of(child);
        if (std::ranges::count(unit.children, child) == 0) unit.children.emplace_back(child);
      }
    }
  }

  const ModelConfig& config_;
  const ModuleNames& names_;
  Graph graph_;
  GraphBuilder builder_;
  ParameterId lm_head_weight_ = 0;
  ActivationId per_layer_inputs_ = 0;
  std::map<int, KeysAndValues> cached_;
};

}  // namespace

Graph build_graph(const ModelConfig& config, const Checkpoint& checkpoint,
                  const Reporter& reporter) {
  return DecoderBuilder(config, checkpoint).build(reporter);
}

std::optional<std::string> find_mtp_head(const ModelConfig& config, const Checkpoint& checkpoint) {
  if (!config.mtp) return std::nullopt;
  const TensorFinder finder(config, checkpoint);
  for (const std::string& head :
       {config.mtp->module, config.names.base_model + "." + config.mtp->module}) {
    if (finder.has_any(head + ".")) return head;
  }
  return std::nullopt;
}

Graph build_mtp_graph(ModelConfig config, const Checkpoint& checkpoint) {
  const std::string head = find_mtp_head(config, checkpoint).value();
  std::erase_if(config.layers, [](const LayerConfig& layer) {
    return layer.sublayers.front() != Sublayer::attention;
  });
  if (config.layers.empty()) fail("the model has no block with attention, as its MTP head needs");
  config.layers.erase(config.layers.begin(), config.layers.end() - 1);
  return DecoderBuilder(config, checkpoint).build_mtp_head(head);
}

}  // namespace shardfit
