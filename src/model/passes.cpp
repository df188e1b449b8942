#include "model/passes.h"

#include <map>
#include <set>

#include "base/error.h"

namespace shardfit {
namespace {

/// Returns the quantizable matrices of the blocks, or else those of the embeddings and the LM head.
std::set<ParameterId> matrices_of(const Description& model, bool in_blocks) {
  std::set<ParameterId> ids;
  for (int unit = 0; unit <= model.head(); ++unit) {
    const bool is_end = unit == Description::kEmbedding || unit == model.head() ||
                        (model.units[unit].is_table() && !model.is_sketch);
    if (is_end == in_blocks) continue;
    for (const Step& step : model.units[unit].steps) {
      for (const ParameterId id : step.parameters) {
        const Parameter& parameter = model.parameters[id];
        if (parameter.dimensions.size() == 2 && !parameter.stays_exact) ids.insert(id);
      }
    }
  }
  return ids;
}

void quantize_all(Description& model, std::set<ParameterId> ids, const Scheme& asked,
                  std::string_view flag, const Reporter& reporter) {
  std::erase_if(ids, [&](ParameterId id) {
    return is_quantized(model.parameters[id].source().matrix.encoding);
  });
  if (ids.empty()) {
    fail("{} finds its weights quantized already; leave it out, or start from the original model",
         flag);
  }
  Scheme scheme = asked;
  for (const ParameterId id : ids) scheme = scheme.fitted_to(model.parameters[id].matrix.columns);

  // Maps a row length to the group size used, or to 0 if such rows are not quantized.
  std::map<int64_t, int64_t> misfits;
  for (const ParameterId id : ids) {
    Parameter& parameter = model.parameters[id];
    const Matrix& matrix = parameter.matrix = scheme.matrix_for(parameter.source().matrix);
    if (!is_quantized(matrix.encoding)) {
      misfits[matrix.columns] = 0;
      continue;
    }
    parameter.scheme = scheme;
    parameter.input.reset();
    if (const auto format = input_format(scheme, matrix.columns)) parameter.input = {*format};
    if (scheme.group != kWholeRow && matrix.scaling.group != scheme.group) {
      misfits[matrix.columns] = matrix.scaling.group;
    }
  }

  if (scheme.group != asked.group) {
    reporter.warn(
        fmt::format("{} {}: groups of {} do not divide every row, so groups of {} are used", flag,
                    scheme.name, asked.group, scheme.group));
  }
  for (const auto& [columns, group] : misfits) {
    reporter.warn(
        fmt::format("{} {}: groups of {} do not divide rows of {} weights, so those {}", flag,
                    scheme.name, scheme.group, columns,
                    group == 0 ? "are not quantized" : fmt::format("get groups of {}", group)));
  }
}

/// Rewrites the nodes of one unit after another.
class Rounder {
 public:
  explicit Rounder(Description& model) : model_(model) {}

  std::vector<Step> run(std::vector<Step> steps) {
    for (Step& step : steps) {
      for (ValueId& input : step.inputs) {
        if (const auto found = cached_.find(input); found != cached_.end()) input = found->second;
      }
      if (step.is<step::Linear>()) {
        round(step.inputs[0], model_.parameters[step.parameters[0]].input);
      } else if (step.is_layer()) {
        round_cached(step.inputs[0], model_.parameters[step.parameters[0]].input);
      } else if (const auto* attention = std::get_if<step::Attention>(&step.kind);
                 attention != nullptr && states_.insert(attention->state).second) {
        round_cached(step.inputs[1], model_.states[attention->state].keys);
        round_cached(step.inputs.back(), model_.states[attention->state].values);
      } else if (auto* experts = std::get_if<step::Experts>(&step.kind)) {
        for (step::Experts::Projection& projection : experts->projections) round(projection, step);
      }
      steps_.push_back(std::move(step));
    }
    return std::exchange(steps_, {});
  }

 private:
  static void require_possible(const RoundingRule& rule) {
    if (rule.format.unsupported_reason.empty()) return;
    fail("{}, which --activations checkpoint cannot give; pass --activations float or auto",
         rule.format.unsupported_reason);
  }

  void round(step::Experts::Projection& projection, Step& step) const {
    const Parameter& weight = model_.parameters[projection.weight];
    if (!weight.input) return;
    RoundingRule rule = *weight.input;
    if (rule.format.unsupported_reason.empty() &&
        rule.format.quantization.scope == ActivationQuant::Scope::sequence) {
      rule.format.unsupported_reason = fmt::format(
          "config.json asks for dynamic scales by 'tensor' for the experts {}", quote(weight.name));
    }
    require_possible(rule);
    projection.rounds = true;
    step.parameters.insert(step.parameters.end(), rule.parameters.begin(), rule.parameters.end());
  }

  /// All later readers of a cached activation also see the quantized version.
  void round_cached(ValueId& value, const std::optional<RoundingRule>& rule) {
    const ValueId exact = value;
    round(value, rule);
    cached_[exact] = value;
  }

  void round(ValueId& value, const std::optional<RoundingRule>& rule) {
    if (!rule) return;
    require_possible(*rule);
    // The Q, K and V projections share one `FakeQuant` node, unless each has its own scale.
    for (const Step& earlier : steps_) {
      const auto* kind = std::get_if<step::Round>(&earlier.kind);
      if (kind != nullptr && kind->rounding == rule->format.quantization &&
          earlier.inputs[0] == value && earlier.parameters == rule->parameters) {
        value = earlier.output;
        return;
      }
    }
    Value rounded = model_.values[value];
    rounded.name += ".rounded";
    const auto id = static_cast<ValueId>(model_.values.size());
    model_.values.push_back(std::move(rounded));
    steps_.push_back({step::Round{rule->format.quantization}, {value}, rule->parameters, id});
    value = id;
  }

  Description& model_;
  std::vector<Step> steps_;
  std::map<ValueId, ValueId> cached_;
  std::set<int> states_;  // States whose keys and values are already handled.
};

}  // namespace

LoadSchemes::LoadSchemes(const std::string& for_blocks, const std::string& for_head,
                         std::optional<int64_t> group_size) {
  if (group_size == 0) fail("--group-size is 0, but must be positive, or -1 for whole rows");
  if (!for_blocks.empty()) blocks = find_scheme(for_blocks, group_size.value_or(0), "--quantize");
  if (!for_head.empty()) {
    // A group size that was given for the blocks does not apply to an LM head whose scheme is
    // per-channel or has a fixed group size.
    head = find_scheme(for_head, 0, "--quantize-head");
    if (!blocks || (head->encoding >= Encoding::int8 && head->group != kWholeRow)) {
      head = find_scheme(for_head, group_size.value_or(0), "--quantize-head");
    }
  }
  if (group_size && !blocks && !head) fail("--group-size needs --quantize or --quantize-head");
}

void quantize_on_load(Description& model, const LoadSchemes& schemes, const Reporter& reporter) {
  if (schemes.blocks) {
    quantize_all(model, matrices_of(model, true), *schemes.blocks, "--quantize", reporter);
  }
  if (schemes.head) {
    quantize_all(model, matrices_of(model, false), *schemes.head, "--quantize-head", reporter);
  }
}

void add_rounding(Description& model) {
  Rounder rounder(model);
  for (Unit& unit : model.units) unit.steps = rounder.run(std::move(unit.steps));
}

}  // namespace shardfit
