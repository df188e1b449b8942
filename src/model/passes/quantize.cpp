#include "model/passes/quantize.h"

#include <map>
#include <set>

#include "base/error.h"

namespace shardfit {
namespace {

/// Returns the quantizable matrices of the blocks, or else those of the embeddings and the LM head.
std::set<ParameterId> matrices_of(const Graph& model, bool in_blocks) {
  std::set<ParameterId> ids;
  for (int unit = 0; unit <= model.lm_head(); ++unit) {
    const bool is_outside =
        model.is_embedding_or_head(unit) || (model.units[unit].is_embedding() && !model.is_generic);
    if (is_outside == in_blocks) continue;
    for (const Node& node : model.units[unit].nodes) {
      for (const ParameterId id : node.parameters) {
        const Parameter& parameter = model.parameters[id];
        if (parameter.dimensions.size() == 2 && !parameter.never_quantized) ids.insert(id);
      }
    }
  }
  return ids;
}

void quantize_all(Graph& model, std::set<ParameterId> ids, const Scheme& asked,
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
  std::map<int64_t, int64_t> irregular_groups;
  for (const ParameterId id : ids) {
    Parameter& parameter = model.parameters[id];
    const Matrix& matrix = parameter.matrix = scheme.matrix_for(parameter.source().matrix);
    if (!is_quantized(matrix.encoding)) {
      irregular_groups[matrix.columns] = 0;
      continue;
    }
    parameter.scheme = scheme;
    parameter.input_quant.reset();
    if (const auto format = input_format(scheme, matrix.columns)) parameter.input_quant = {*format};
    if (scheme.group != kWholeRow && matrix.scaling.group != scheme.group) {
      irregular_groups[matrix.columns] = matrix.scaling.group;
    }
  }

  if (scheme.group != asked.group) {
    reporter.warn(
        fmt::format("{} {}: groups of {} do not divide every row, so groups of {} are used", flag,
                    scheme.name, asked.group, scheme.group));
  }
  for (const auto& [columns, group] : irregular_groups) {
    reporter.warn(
        fmt::format("{} {}: groups of {} do not divide rows of {} weights, so those {}", flag,
                    scheme.name, scheme.group, columns,
                    group == 0 ? "are not quantized" : fmt::format("get groups of {}", group)));
  }
}

/// Rewrites the nodes of one unit after another.
class FakeQuantInserter {
 public:
  explicit FakeQuantInserter(Graph& model) : model_(model) {}

  std::vector<Node> run(std::vector<Node> nodes) {
    for (Node& node : nodes) {
      for (ActivationId& input : node.inputs) {
        if (const auto found = cached_.find(input); found != cached_.end()) input = found->second;
      }
      if (node.is<node::Linear>()) {
        fake_quantize(node.inputs[0], model_.parameters[node.parameters[0]].input_quant);
      } else if (node.is_linear_module()) {
        fake_quantize_cached(node.inputs[0], model_.parameters[node.parameters[0]].input_quant);
      } else if (const auto* attention = std::get_if<node::Attention>(&node.kind);
                 attention != nullptr && states_.insert(attention->state).second) {
        fake_quantize_cached(node.inputs[1], model_.states[attention->state].key_quant);
        fake_quantize_cached(node.inputs.back(), model_.states[attention->state].value_quant);
      } else if (auto* experts = std::get_if<node::MoeFfn>(&node.kind)) {
        for (node::MoeFfn::Projection& projection : experts->projections)
          fake_quantize(projection, node);
      }
      nodes_.push_back(std::move(node));
    }
    return std::exchange(nodes_, {});
  }

 private:
  static void require_possible(const FakeQuantRule& rule) {
    if (rule.format.unsupported_reason.empty()) return;
    fail("{}, which --activations checkpoint cannot give; pass --activations float or auto",
         rule.format.unsupported_reason);
  }

  void fake_quantize(node::MoeFfn::Projection& projection, Node& node) const {
    const Parameter& weight = model_.parameters[projection.weight];
    if (!weight.input_quant) return;
    FakeQuantRule rule = *weight.input_quant;
    if (rule.format.unsupported_reason.empty() &&
        rule.format.quantization.scope == ActivationQuant::Scope::sequence) {
      rule.format.unsupported_reason = fmt::format(
          "config.json asks for dynamic scales by 'tensor' for the experts {}", quote(weight.name));
    }
    require_possible(rule);
    projection.quantizes_input = true;
    node.parameters.insert(node.parameters.end(), rule.parameters.begin(), rule.parameters.end());
  }

  /// All later readers of a cached activation also see the quantized version.
  void fake_quantize_cached(ActivationId& activation, const std::optional<FakeQuantRule>& rule) {
    const ActivationId exact = activation;
    fake_quantize(activation, rule);
    cached_[exact] = activation;
  }

  void fake_quantize(ActivationId& activation, const std::optional<FakeQuantRule>& rule) {
    if (!rule) return;
    require_possible(*rule);
    // The Q, K and V projections share one `FakeQuant` node, unless each has its own scale.
    for (const Node& earlier : nodes_) {
      const auto* kind = std::get_if<node::FakeQuant>(&earlier.kind);
      if (kind != nullptr && kind->params == rule->format.quantization &&
          earlier.inputs[0] == activation && earlier.parameters == rule->parameters) {
        activation = earlier.output;
        return;
      }
    }
    Activation quantized = model_.activations[activation];
    quantized.name += ".rounded";
    activation = model_.add_node(
        nodes_, {node::FakeQuant{rule->format.quantization}, {activation}, rule->parameters},
        std::move(quantized));
  }

  Graph& model_;
  std::vector<Node> nodes_;
  std::map<ActivationId, ActivationId> cached_;
  std::set<int> states_;  // States whose keys and values are already handled.
};

}  // namespace

LoadSchemes::LoadSchemes(const std::string& for_blocks, const std::string& for_lm_head,
                         std::optional<int64_t> group_size) {
  if (group_size == 0) fail("--group-size is 0, but must be positive, or -1 for whole rows");
  if (!for_blocks.empty()) blocks = find_scheme(for_blocks, group_size.value_or(0), "--quantize");
  if (!for_lm_head.empty()) {
    // A group size that was given for the blocks does not apply to an LM head whose scheme is
    // per-channel or has a fixed group size.
    lm_head = find_scheme(for_lm_head, 0, "--quantize-head");
    if (!blocks || (lm_head->encoding >= Encoding::int8 && lm_head->group != kWholeRow)) {
      lm_head = find_scheme(for_lm_head, group_size.value_or(0), "--quantize-head");
    }
  }
  if (group_size && !blocks && !lm_head) fail("--group-size needs --quantize or --quantize-head");
}

void quantize_on_load(Graph& model, const LoadSchemes& schemes, const Reporter& reporter) {
  if (schemes.blocks) {
    quantize_all(model, matrices_of(model, true), *schemes.blocks, "--quantize", reporter);
  }
  if (schemes.lm_head) {
    quantize_all(model, matrices_of(model, false), *schemes.lm_head, "--quantize-head", reporter);
  }
}

void insert_fake_quant(Graph& model) {
  FakeQuantInserter inserter(model);
  for (PlacementUnit& unit : model.units) unit.nodes = inserter.run(std::move(unit.nodes));
}

}  // namespace shardfit
