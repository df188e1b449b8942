#include "model/passes/autograd.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "model/graph/dataflow.h"
#include "quant/training_shapes.h"

namespace shardfit {
namespace {

using TapeNode = Tape::TapeNode;

/// What the backward pass of a node does with one of the node's inputs.
struct GradientRule {
  bool is_read = false;
  bool aliases_output = false;  ///< The input's gradient is the output's, unchanged.
  bool can_accumulate = false;
  bool has_gradient = true;
  bool is_optional = can_accumulate;  ///< The node can skip this gradient.
};

GradientRule rule_for(const Node& node, size_t input, bool is_trainable) {
  const bool is_last = input + 1 == node.inputs.size();
  if (node.is<node::Add>() || (node.is<node::Linear>() && input > 0))
    return {.aliases_output = true};
  if (node.is<node::Linear>()) return {.is_read = is_trainable, .can_accumulate = true};
  if (node.is<node::PerHeadMatmul>())
    return {.is_read = is_trainable && is_last, .can_accumulate = true, .has_gradient = is_last};
  if (node.is<node::Norm, node::WeightlessRmsNorm>())
    return {.is_read = true, .can_accumulate = true};
  if (node.is<node::MoeFfn>())
    return {.is_read = true, .can_accumulate = true, .has_gradient = input == 0};
  if (node.is<node::Attention>())
    return {.is_read = true, .can_accumulate = input > 0, .is_optional = false};
  if (node.is<node::RouterWeights>()) return {.is_read = true, .has_gradient = is_last};
  if (node.is<node::Slice, node::GatherRows>()) return {.can_accumulate = true};
  if (node.is<node::Concat, node::Scale, node::Rope>()) return {};
  const auto* unary = std::get_if<node::Unary>(&node.kind);
  return {.is_read = unary == nullptr || unary->function.kind != UnaryOp::Kind::scale};
}

class TapeBuilder {
 public:
  TapeBuilder(const Graph& model, bool gradient_checkpointing, Tape& tape)
      : model_(model),
        gradient_checkpointing_(gradient_checkpointing),
        tape_(tape),
        requires_grad_(model.activations.size()) {
    for (const Activation& activation : model.activations)
      tape.buffers.push_back({activation.rows, activation.width});
    for (std::vector<ActivationId>& live_in : live_in_activations(model))
      tape.units.push_back({.live_in = std::move(live_in)});
    for (const PlacementUnit& unit : model.units) {
      for (const Node& node : unit.nodes) {
        requires_grad_[node.output] = has_trainable_weights(node) ||
                                      std::ranges::any_of(node.inputs, [&](ActivationId input) {
                                        return requires_grad_[input];
                                      });
      }
    }
  }

  void build(bool has_teacher) {
    const ActivationId logits = model_.units.back().output();
    gradients_[logits] = logits;
    tape_.units.back().backward.push_back(
        {.kind = TapeNode::Kind::loss,
         .output = logits,
         .scratch = has_teacher ? add_like(logits) : Tape::kNone});
    for (unit_ = model_.lm_head(); unit_ >= 0; --unit_) {
      const PlacementUnit& unit = model_.units[unit_];
      available_.clear();
      add_forward(unit);
      for (const ActivationId activation : live_out()) {
        if (needs_gradient(activation)) passes().gradients.push_back(gradients_.at(activation));
      }
      std::for_each(unit.nodes.rbegin(), unit.nodes.rend(), [&](const Node& node) {
        if (needs_gradient(node.output)) add_backward(node);
        gradients_.erase(node.output);
      });
    }
  }

 private:
  Tape::UnitPasses& passes() { return tape_.units[unit_]; }
  std::span<const ActivationId> live_out() const {
    return unit_ == model_.lm_head() ? std::span<const ActivationId>()
                                     : tape_.units[unit_ + 1].live_in;
  }

  // An activation that only selects experts has no gradient.
  bool needs_gradient(ActivationId activation) const {
    return requires_grad_[activation] && gradients_.contains(activation);
  }

  bool has_trainable_weights(const Node& node) const {
    return std::ranges::any_of(node.parameters,
                               [&](ParameterId id) { return model_.parameters[id].requires_grad; });
  }
  ActivationId add(RowKind rows, int64_t width) {
    tape_.buffers.push_back({rows, width});
    return static_cast<ActivationId>(tape_.buffers.size()) - 1;
  }
  ActivationId add_like(ActivationId activation) {
    return add(tape_.buffers[activation].rows, tape_.buffers[activation].width);
  }

  ActivationId save_copy(ActivationId activation) {
    const ActivationId copy = available_[activation] = add_like(activation);
    tape_.buffers[copy].saved_by = unit_;
    passes().forward.push_back({TapeNode::Kind::save, nullptr, {activation}, copy});
    return copy;
  }

  // If a unit only slices an input, it saves the slice and not the whole input. A residual that
  // only the unit's final addition reads is not needed again.
  void add_forward(const PlacementUnit& unit) {
    for (const ActivationId live_in : passes().live_in) {
      const auto reads_all = [&](const Node& node) {
        const bool is_final_add = node.is<node::Add>() && &node == &unit.nodes.back();
        return !node.is<node::Slice>() && !is_final_add &&
               std::ranges::count(node.inputs, live_in) > 0;
      };
      if (std::ranges::any_of(unit.nodes, reads_all)) save_copy(live_in);
    }
    for (const Node& node : unit.nodes) {
      TapeNode& tape_node = passes().forward.emplace_back(
          TapeNode{TapeNode::Kind::forward, &node, node.inputs, node.output});
      for (ActivationId& input : tape_node.inputs) {
        if (available_.contains(input)) input = available_[input];
      }
      if (unit_ == model_.lm_head()) available_[node.output] = node.output;
    }
  }

  /// Makes a forward activation available to the backward pass. Cheap ones are always recomputed.
  ActivationId saved_or_recomputed(ActivationId activation) {
    if (const auto found = available_.find(activation); found != available_.end())
      return found->second;
    const Node& node = *std::ranges::find(model_.units[unit_].nodes, activation, &Node::output);
    const bool is_cheap =
        node.is<node::Norm, node::WeightlessRmsNorm, node::Gate, node::Unary, node::ExactGelu,
                node::GroupedTopK, node::Route, node::RouterWeights>();
    const bool lacks_input =
        node.is<node::Slice>() && std::ranges::count(passes().live_in, node.inputs[0]) > 0;
    if (lacks_input || (!gradient_checkpointing_ && !is_cheap)) {
      if (std::ranges::count(live_out(), activation) > 0) return save_copy(activation);
      tape_.buffers[activation].saved_by = unit_;
      return available_[activation] = activation;
    }
    TapeNode recompute{TapeNode::Kind::forward, &node};
    for (const ActivationId input : node.inputs)
      recompute.inputs.push_back(saved_or_recomputed(input));
    recompute.output = add_like(activation);
    passes().backward.push_back(recompute);
    return available_[activation] = recompute.output;
  }

  void add_backward(const Node& node) {
    const ActivationId output_gradient = gradients_.at(node.output);
    TapeNode tape_node{.kind = TapeNode::Kind::backward, .node = &node, .output = output_gradient};
    std::vector<std::pair<ActivationId, ActivationId>> contributions;  // Inputs and their buffers.
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const ActivationId input = node.inputs[i];
      const GradientRule rule = rule_for(node, i, has_trainable_weights(node));
      tape_node.inputs.push_back(rule.is_read ? saved_or_recomputed(input) : Tape::kNone);
      Tape::Gradient& gradient = tape_node.gradients.emplace_back();
      const bool is_wanted = requires_grad_[input] || (!rule.is_optional && !rule.aliases_output);
      if (!rule.has_gradient || !is_wanted) continue;
      if (rule.aliases_output) {
        contributions.emplace_back(input, output_gradient);
      } else if (rule.can_accumulate && owns_gradient_buffer(input)) {
        gradient = {gradients_.at(input), true};
      } else {
        gradient.buffer = add_like(input);
        contributions.emplace_back(input, gradient.buffer);
      }
    }
    if (node.is<node::Route>()) tape_node.inputs.push_back(saved_or_recomputed(node.output));
    if (const int64_t width = scratch_width(node); width > 0) {
      tape_node.scratch = add(tape_.buffers[node.output].rows, width);
    }
    passes().backward.push_back(std::move(tape_node));
    for (const auto& [input, buffer] : contributions) add_contribution(input, buffer);
  }

  // The inputs of an addition alias the gradient of its output. Accumulating in place is right only
  // once no other activation needs that buffer.
  bool owns_gradient_buffer(ActivationId activation) const {
    const auto found = gradients_.find(activation);
    return found != gradients_.end() && std::ranges::count_if(gradients_, [&](const auto& other) {
                                          return other.second == found->second;
                                        }) == 1;
  }

  void add_contribution(ActivationId activation, ActivationId buffer) {
    const auto [found, is_first] = gradients_.try_emplace(activation, buffer);
    if (is_first) return;
    const ActivationId sum = add_like(activation);
    passes().backward.push_back({TapeNode::Kind::add, nullptr, {found->second, buffer}, sum});
    found->second = sum;
  }

  int64_t scratch_width(const Node& node) const {
    const int64_t width = model_.activations[node.output].width;
    if (const auto* experts = std::get_if<node::MoeFfn>(&node.kind)) {
      return ExpertScratchWidths(model_, *experts).total();
    }
    if (const auto* attention = std::get_if<node::Attention>(&node.kind)) {
      const LayerState& state = model_.states[attention->state];
      return 2 * state.heads * kAttentionBackwardQueries + width / state.value_dim();
    }
    if (node.is<node::RouterWeights>() && has_trainable_weights(node))
      return model_.parameters[node.parameters[0]].matrix.columns;
    return node.is<node::Norm>() && has_trainable_weights(node) ? width : 0;
  }

  const Graph& model_;
  bool gradient_checkpointing_;
  Tape& tape_;
  std::vector<bool> requires_grad_;  // True if the activation depends on a trained weight.
  // The gradient buffer of each activation whose node has not had its backward pass yet.
  std::map<ActivationId, ActivationId> gradients_;
  std::map<ActivationId, ActivationId> available_;
  int unit_ = 0;
};

}  // namespace

void prepare_training(Graph& model, bool full) {
  if (model.config.gated_attention ||
      std::ranges::any_of(model.states, &LayerState::recurrent_floats)) {
    fail(
        "{} cannot be fine-tuned: its delta-net layers (linear_attn) and gated attention have no "
        "gradients here; an adapter that was trained elsewhere runs with --adapter",
        model.config.family);
  }
  fuse(model, false);  // The backward pass of a gate reads both of its inputs.
  for (PlacementUnit& unit : model.units) unit.trains_experts = full && unit.is_experts();
  for (Parameter& parameter : model.parameters) {
    parameter.requires_grad =
        full ? !parameter.is_added_bias && !parameter.is_buffer : parameter.is_lora();
    if (parameter.requires_grad)
      parameter.matrix = {Encoding::f32, parameter.matrix.rows, parameter.matrix.columns};
  }
}

std::vector<ActivationId> Tape::TapeNode::buffers() const {
  std::vector<ActivationId> all = inputs;
  all.insert(all.end(), {output, scratch});
  for (const Gradient& gradient : gradients) all.push_back(gradient.buffer);
  std::erase(all, kNone);
  return all;
}

Tape::Tape(const Graph& model, bool gradient_checkpointing, bool has_teacher) {
  TapeBuilder(model, gradient_checkpointing, *this).build(has_teacher);
}

// Each array must start where a GPU can load four floats at once.
ExpertScratchWidths::ExpertScratchWidths(const Graph& model, const node::MoeFfn& experts) {
  const Matrix& down = model.parameters[experts.projections.back().weight].matrix;
  outer = round_up(down.rows, 4);
  inner = round_up(down.columns, 4);
}

}  // namespace shardfit
