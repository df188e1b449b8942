#include "model/tape.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/overloaded.h"
#include "model/flow.h"
#include "quant/training_shapes.h"

namespace shardfit {
namespace {

using Move = Tape::Move;

/// What the backward pass of a node does with one of the node's inputs.
struct InputRule {
  bool is_read = false;
  bool inherits = false;  ///< The input's gradient is the output's, unchanged.
  bool can_add = false;
  bool has_gradient = true;
  bool is_optional = can_add;  ///< The node can skip this gradient.
};

InputRule rule_for(const Step& step, size_t input, bool trains) {
  return std::visit(
      Overloaded{
          [&](const step::Linear& /*linear*/) {
            return input == 0 ? InputRule{.is_read = trains, .can_add = true}
                              : InputRule{.inherits = true};
          },
          [](const step::Add& /*add*/) { return InputRule{.inherits = true}; },
          [](const step::Norm& /*norm*/) { return InputRule{.is_read = true, .can_add = true}; },
          [&](const step::Experts& /*experts*/) {
            return InputRule{.is_read = true, .can_add = true, .has_gradient = input == 0};
          },
          [&](const step::Attention& /*attention*/) {
            return InputRule{.is_read = true, .can_add = input > 0, .is_optional = false};
          },
          [&](const step::HeadProduct& /*product*/) {
            const bool is_used = input + 1 == step.inputs.size();
            return InputRule{
                .is_read = trains && is_used, .can_add = true, .has_gradient = is_used};
          },
          [&](const step::Reweigh& /*reweigh*/) {
            return InputRule{.is_read = true, .has_gradient = input + 1 == step.inputs.size()};
          },
          [](const step::Normalize& /*norm*/) {
            return InputRule{.is_read = true, .can_add = true};
          },
          [](const step::Take& /*take*/) { return InputRule{.can_add = true}; },
          [](const step::Join& /*join*/) { return InputRule{}; },
          [](const step::Scale& /*scale*/) { return InputRule{}; },
          [](const step::Select& /*select*/) { return InputRule{.can_add = true}; },
          [](const step::Rope& /*rope*/) { return InputRule{}; },
          [](const step::Activate& each) {
            return InputRule{.is_read = each.activation.kind != UnaryOp::Kind::scale};
          },
          [](const auto& /*other*/) { return InputRule{.is_read = true}; }},
      step.kind);
}

class TapeWriter {
 public:
  TapeWriter(const Description& model, bool recomputes, Tape& tape)
      : model_(model), recomputes_(recomputes), tape_(tape), varies_(model.values.size()) {
    for (const Value& value : model.values) tape.values.push_back({value.rows, value.width});
    for (std::vector<ValueId>& carried : carried_values(model))
      tape.units.push_back({.carried = std::move(carried)});
    for (const Unit& unit : model.units) {
      for (const Step& step : unit.steps) {
        varies_[step.output] = trains(step) || std::ranges::any_of(step.inputs, [&](ValueId input) {
                                 return varies_[input];
                               });
      }
    }
  }

  void write(bool has_teacher) {
    const ValueId logits = model_.units.back().output();
    gradients_[logits] = logits;
    tape_.units.back().backward.push_back({.kind = Move::Kind::loss,
                                           .output = logits,
                                           .scratch = has_teacher ? like(logits) : Tape::kNone});
    for (unit_ = model_.head(); unit_ >= 0; --unit_) {
      const Unit& unit = model_.units[unit_];
      at_hand_.clear();
      write_forward(unit);
      for (const ValueId value : passed_on()) {
        if (needs_gradient(value)) pass().gradients.push_back(gradients_.at(value));
      }
      std::for_each(unit.steps.rbegin(), unit.steps.rend(), [&](const Step& step) {
        if (needs_gradient(step.output)) write_gradient(step);
      });
    }
  }

 private:
  Tape::Pass& pass() { return tape_.units[unit_]; }
  std::span<const ValueId> passed_on() const {
    return unit_ == model_.head() ? std::span<const ValueId>() : tape_.units[unit_ + 1].carried;
  }

  // An activation that only selects experts has no gradient.
  bool needs_gradient(ValueId value) const { return varies_[value] && gradients_.contains(value); }

  bool trains(const Step& step) const {
    return std::ranges::any_of(step.parameters,
                               [&](ParameterId id) { return model_.parameters[id].trains; });
  }
  ValueId add(RowKind rows, int64_t width) {
    tape_.values.push_back({rows, width});
    return static_cast<ValueId>(tape_.values.size()) - 1;
  }
  ValueId like(ValueId value) { return add(tape_.values[value].rows, tape_.values[value].width); }

  ValueId keep_copy(ValueId value) {
    const ValueId copy = at_hand_[value] = like(value);
    tape_.values[copy].keeper = unit_;
    pass().forward.push_back({Move::Kind::keep, nullptr, {value}, copy});
    return copy;
  }

  // If a unit only slices an input, it saves the slice and not the whole input.
  void write_forward(const Unit& unit) {
    for (const ValueId carried : pass().carried) {
      const auto reads_all = [&](const Step& step) {
        return !step.is<step::Take>() && std::ranges::count(step.inputs, carried) > 0;
      };
      if (std::ranges::any_of(unit.steps, reads_all)) keep_copy(carried);
    }
    for (const Step& step : unit.steps) {
      Move& move =
          pass().forward.emplace_back(Move{Move::Kind::forward, &step, step.inputs, step.output});
      for (ValueId& input : move.inputs) {
        if (at_hand_.contains(input)) input = at_hand_[input];
      }
      if (unit_ == model_.head()) at_hand_[step.output] = step.output;
    }
  }

  /// Makes a forward activation available to the backward pass. Cheap ones are always recomputed.
  ValueId recall(ValueId value) {
    if (const auto found = at_hand_.find(value); found != at_hand_.end()) return found->second;
    const Step& step = *std::ranges::find(model_.units[unit_].steps, value, &Step::output);
    const bool is_cheap = step.is<step::Norm, step::Normalize, step::Gate, step::Activate,
                                  step::RankExperts, step::Route, step::Reweigh>();
    const bool lacks_input =
        step.is<step::Take>() && std::ranges::count(pass().carried, step.inputs[0]) > 0;
    if (lacks_input || (!recomputes_ && !is_cheap)) {
      if (std::ranges::count(passed_on(), value) > 0) return keep_copy(value);
      tape_.values[value].keeper = unit_;
      return at_hand_[value] = value;
    }
    Move again{Move::Kind::forward, &step};
    for (const ValueId input : step.inputs) again.inputs.push_back(recall(input));
    again.output = like(value);
    pass().backward.push_back(again);
    return at_hand_[value] = again.output;
  }

  void write_gradient(const Step& step) {
    Move move{.kind = Move::Kind::backward, .step = &step, .output = gradients_.at(step.output)};
    for (size_t i = 0; i < step.inputs.size(); ++i) {
      const InputRule rule = rule_for(step, i, trains(step));
      move.inputs.push_back(rule.is_read ? recall(step.inputs[i]) : Tape::kNone);
      const bool is_wanted = varies_[step.inputs[i]] || (!rule.is_optional && !rule.inherits);
      move.gradients.push_back(rule.has_gradient && is_wanted
                                   ? gradient_of(step.inputs[i], rule, move.output)
                                   : Tape::Gradient());
    }
    if (step.is<step::Route>()) move.inputs.push_back(recall(step.output));
    if (const int64_t width = scratch_width(step); width > 0) {
      move.scratch = add(tape_.values[step.output].rows, width);
    }
    pass().backward.push_back(std::move(move));
  }

  // A residual and its branch share an aliased gradient. The branch starts from that residual, so
  // the branch's backward pass ends before anything is accumulated into the gradient.
  Tape::Gradient gradient_of(ValueId input, const InputRule& rule, ValueId of_output) {
    if (const auto found = gradients_.find(input); found != gradients_.end()) {
      if (rule.can_add) return {found->second, true};
      fail<Error>("{} has two readers whose gradients cannot be added", model_.values[input].name);
    }
    gradients_[input] = rule.inherits ? of_output : like(input);
    return {rule.inherits ? Tape::kNone : gradients_[input]};
  }

  int64_t scratch_width(const Step& step) const {
    const int64_t width = model_.values[step.output].width;
    if (const auto* experts = std::get_if<step::Experts>(&step.kind)) {
      return ExpertScratchWidths(model_, *experts).total();
    }
    if (const auto* attention = std::get_if<step::Attention>(&step.kind)) {
      const LayerState& state = model_.states[attention->state];
      return 2 * state.heads * kAttentionBackwardQueries + width / state.value_dim();
    }
    if (step.is<step::Reweigh>() && trains(step))
      return model_.parameters[step.parameters[0]].matrix.columns;
    return step.is<step::Norm>() && trains(step) ? width : 0;
  }

  const Description& model_;
  bool recomputes_;
  Tape& tape_;
  std::vector<bool> varies_;  // True if the activation depends on a trained weight.
  std::map<ValueId, ValueId> gradients_;
  std::map<ValueId, ValueId> at_hand_;
  int unit_ = 0;
};

}  // namespace

void prepare_training(Description& model, bool full) {
  if (model.spec.gates_attention) {
    fail(
        "{} cannot be fine-tuned: its delta-net layers (linear_attn) and gated attention have no "
        "gradients here; an adapter that was trained elsewhere runs with --adapter",
        model.spec.family);
  }
  std::vector<std::string> gated;  // The backward pass of a gate reads both inputs.
  std::vector<Unit> units;
  for (Unit& unit : model.units) {
    for (const Step& step : unit.steps) {
      if (step.is<step::Gate>()) gated.push_back(model.values[step.inputs[1]].name);
    }
    if (!unit.is_experts()) {
      units.push_back({std::move(unit.module), std::move(unit.steps)});
      continue;
    }
    std::ranges::move(unit.steps, std::back_inserter(units.back().steps));
  }
  model.units = std::move(units);
  fuse(model, gated);
  for (Parameter& parameter : model.parameters) {
    parameter.trains =
        full ? !parameter.is_spare && !parameter.is_buffer : parameter.is_of_adapter();
    if (parameter.trains)
      parameter.matrix = {Encoding::f32, parameter.matrix.rows, parameter.matrix.columns};
  }
}

std::vector<ValueId> Tape::Move::values() const {
  std::vector<ValueId> all = inputs;
  all.insert(all.end(), {output, scratch});
  for (const Gradient& gradient : gradients) all.push_back(gradient.value);
  std::erase(all, kNone);
  return all;
}

Tape::Tape(const Description& model, bool recomputes, bool has_teacher) {
  TapeWriter(model, recomputes, *this).write(has_teacher);
}

// Each array must start where a GPU can load four floats at once.
ExpertScratchWidths::ExpertScratchWidths(const Description& model, const step::Experts& experts) {
  const Matrix& down = model.parameters[experts.projections.back().weight].matrix;
  outer = round_up(down.rows, 4);
  inner = round_up(down.columns, 4);
}

}  // namespace shardfit
