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

ExpertsCase case_like(const Description& model, const step::Experts& experts) {
  const step::Experts::Projection& gate = experts.projections.front();
  const Parameter& weight = model.parameters[gate.weight];
  return {.gate = without_size(weight.matrix),
          .interleaved = experts.projections.size() == 2,
          .biases = gate.bias.has_value(),
          .gating = experts.gating,
          .rounding = gate.rounds && weight.input ? std::optional(weight.input->format.quantization)
                                                  : std::nullopt};
}

void add_step(const Description& model, const Step& step, cuda::KernelUse& use) {
  const auto add_epilogue = [&](Epilogue epilogue) {
    if (epilogue == Epilogue::gelu_gate) use.gate = epilogue;
  };
  std::visit(
      Overloaded{[&](const step::Embed& embed) { use.embeds_positions |= embed.by_position; },
                 [&](const step::Norm& norm) {
                   use.norm.unit_offset |= norm.form.unit_offset;
                   use.norm.is_layer_norm |= norm.form.is_layer_norm;
                   use.norm_bias |= step.parameters.size() > 1;
                 },
                 [&](const step::Linear& linear) { add_epilogue(linear.epilogue); },
                 [&](const step::Gate& gate) { add_epilogue(gate.function); },
                 [&](const step::Round& round) { add_once(use.roundings, round.rounding); },
                 [&](const step::Rope& rope) {
                   use.attention.unrotated =
                       rope.head_dim - model.spec.rotaries[rope.rotary].width();
                 },
                 [&](const step::Attention& attention) {
                   use.attention.soft_cap = std::max(use.attention.soft_cap, attention.soft_cap);
                   use.attention.sinks |= !step.parameters.empty();
                 },
                 [&](const step::Activate& activate) {
                   add_once(use.activations, activate.activation, &UnaryOp::kind);
                 },
                 [&](const step::Route& route) { use.routing = route.routing; },
                 [&](const step::Experts& experts) {
                   add_once(use.experts, case_like(model, experts), &ExpertsCase::gate);
                 },
                 [&](const step::HeadProduct& /*product*/) { use.has_head_products = true; },
                 [&](const step::Delta& delta) { use.delta = delta.heads; },
                 [&](const auto& /*other*/) {
                   use.has_rules |=
                       step.is<step::Take, step::Normalize, step::Scale, step::SigmoidGate>();
                 }},
      step.kind);
}

}  // namespace

cuda::KernelUse kernel_use(const Description& model, const Sizing& sizing) {
  cuda::KernelUse use{.weights = {}, .may_round = sizing.may_round};
  for (const Parameter& parameter : model.parameters) {
    add_once(use.weights, without_size(parameter.matrix));
  }
  for (const Unit& unit : model.units) {
    for (const Step& step : unit.steps) add_step(model, step, use);
  }
  for (const LayerState& state : model.states) {
    if (state.fixed_floats > 0) continue;
    add_once(use.caches, kv_layout(state, sizing), &KvLayout::head_dim);
    use.attention.ring_pages = std::max(use.attention.ring_pages, ring_pages(state, sizing));
  }
  return use;
}

}  // namespace shardfit
