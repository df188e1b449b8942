#include "runtime/kernel_use.h"

#include <algorithm>
#include <functional>

#include "base/overloaded.h"

namespace shardfit {
namespace {

template <typename T, typename Key = std::identity>
void add_once(std::vector<T>& list, const T& item, Key key = {}) {
  if (std::ranges::count(list, std::invoke(key, item), key) == 0) list.push_back(item);
}

Matrix without_size(const Matrix& matrix) {
  return {.encoding = matrix.encoding, .scaling = matrix.scaling};
}

MoeTestConfig moe_test_case(const Graph& model, const node::MoeFfn& experts) {
  const node::MoeFfn::Projection& gate = experts.projections.front();
  const Parameter& weight = model.parameters[gate.weight];
  return {.gate = without_size(weight.matrix),
          .interleaved = experts.projections.size() == 2,
          .biases = gate.bias.has_value(),
          .gating = experts.gating,
          .input_quant = gate.quantizes_input && weight.input_quant
                             ? std::optional(weight.input_quant->format.quantization)
                             : std::nullopt};
}

void add_node(const Graph& model, const Node& node, cuda::KernelUse& use) {
  const auto add_epilogue = [&](Epilogue epilogue) {
    if (epilogue == Epilogue::gelu_gate) use.gate = epilogue;
  };
  std::visit(
      Overloaded{
          [&](const node::Embedding& embed) { use.embeds_positions |= embed.by_position; },
          [&](const node::Norm& norm) {
            use.norm.unit_offset |= norm.params.unit_offset;
            use.norm.is_layer_norm |= norm.params.is_layer_norm;
            use.norm_bias |= node.parameters.size() > 1;
          },
          [&](const node::Linear& linear) { add_epilogue(linear.epilogue); },
          [&](const node::Gate& gate) { add_epilogue(gate.function); },
          [&](const node::FakeQuant& fake_quant) {
            add_once(use.activation_quants, fake_quant.params);
          },
          [&](const node::Rope& rope) {
            use.attention.unrotated = rope.head_dim - model.config.rotaries[rope.rotary].width();
          },
          [&](const node::Attention& attention) {
            use.attention.soft_cap = std::max(use.attention.soft_cap, attention.soft_cap);
            use.attention.sinks |= !node.parameters.empty();
          },
          [&](const node::Unary& activate) {
            add_once(use.unary_ops, activate.function, &UnaryOp::kind);
          },
          [&](const node::Route& route) { use.routing = route.routing; },
          [&](const node::MoeFfn& experts) {
            add_once(use.experts, moe_test_case(model, experts), &MoeTestConfig::gate);
          },
          [&](const node::PerHeadMatmul& /*matmul*/) { use.has_per_head_matmuls = true; },
          [&](const node::GatedDeltaNet& delta) { use.delta = delta.heads; },
          [&](const auto& /*other*/) {
            use.has_rowwise_ops |=
                node.is<node::Slice, node::WeightlessRmsNorm, node::Scale, node::SigmoidGate>();
          }},
      node.kind);
}

}  // namespace

cuda::KernelUse kernel_use(const Graph& model, const RuntimeConfig& config) {
  cuda::KernelUse use{.weights = {}, .quantize_activations = config.quantize_activations};
  for (const Parameter& parameter : model.parameters) {
    add_once(use.weights, without_size(parameter.matrix));
  }
  for (const PlacementUnit& unit : model.units) {
    for (const Node& node : unit.nodes) add_node(model, node, use);
  }
  for (const LayerState& state : model.states) {
    if (state.recurrent_floats > 0) continue;
    add_once(use.caches, kv_layout(state, config), &KvLayout::head_dim);
    use.attention.ring_pages = std::max(use.attention.ring_pages, ring_pages(state, config));
  }
  return use;
}

}  // namespace shardfit
