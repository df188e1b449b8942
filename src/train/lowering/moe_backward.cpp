// Lowers the backward pass of MoE layers.
#include <algorithm>
#include <numeric>

#include "train/lowering/tape_lowering.h"

namespace shardfit::train {

// The host sorts the routed tokens by expert. Each expert's backward pass is then ordinary GEMMs.
void TapeLowering::moe_backward(const node::MoeFfn& kind, const Tape::TapeNode& tape_node) {
  const int64_t top_k = model_.config.routing.top_k;
  std::vector<RoutedExpert> routed(rows(tape_node.output) * top_k);
  devices_.download(device_, region(tape_node.inputs[1]), std::span(routed));
  const auto expert_of = [&](int32_t route) { return static_cast<int32_t>(routed[route].expert); };
  std::vector<int32_t> order(routed.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, expert_of);
  std::vector<int32_t> tokens(order.size());
  std::ranges::transform(order, tokens.begin(),
                         [&](int32_t route) { return static_cast<int32_t>(route / top_k); });
  devices_.upload(device_, std::span(order), buffers_.routing_indices);
  devices_.upload(device_, std::span(tokens), buffers_.token_indices);

  accumulator_for(tape_node.gradients[0]);
  std::vector<int32_t> experts(order.size());
  std::ranges::transform(order, experts.begin(), expert_of);
  experts.erase(std::unique(experts.begin(), experts.end()), experts.end());
  executor_.for_each_expert(pass_, experts, [&](int32_t expert, int32_t slot) {
    const auto start_of = [&](int32_t index) {
      return std::ranges::lower_bound(order, index, {}, expert_of) - order.begin();
    };
    expert_backward(kind, tape_node, expert, slot, {start_of(expert), start_of(expert + 1)});
  });
}

// An expert's intermediate activations are never saved, so they are recomputed here.
void TapeLowering::expert_backward(const node::MoeFfn& kind, const Tape::TapeNode& tape_node,
                                   int64_t expert, int64_t slot, Range sorted) {
  const int64_t count = sorted.size();
  const ExpertScratchWidths widths(model_, kind);
  const Matrix& shape = parameter(kind.projections.back().weight).matrix;
  Region rest = region(tape_node.scratch);
  const auto allocate = [&](int64_t row_width) {
    const Region array = rest.words({0, count * row_width});
    rest = rest.words_from(count * row_width);
    return array;
  };
  const Region in = allocate(widths.outer);
  const Region grad_output = allocate(widths.outer);
  const Region inner = allocate(widths.inner);
  const bool is_interleaved = kind.projections.size() == 2;
  const Region gates = allocate(is_interleaved ? 2 * widths.inner : widths.inner);
  const Region ups = is_interleaved ? gates.words_from(1) : allocate(widths.inner);
  const auto layer = [&](size_t index) {
    return Layer{kind.projections[index].weight, kind.projections[index].bias, expert, slot};
  };
  const Layer down = layer(kind.projections.size() - 1);
  const std::vector<Region> projected =
      is_interleaved ? std::vector{gates} : std::vector{gates, ups};

  const Region tokens = buffers_.token_indices.words(sorted);
  enqueue(rowwise::Gather{{count, shape.rows}, region(tape_node.inputs[0]), tokens, in});
  enqueue(rowwise::Gather{{count, shape.rows},
                          region(tape_node.output),
                          buffers_.routing_indices.words(sorted),
                          grad_output});
  for (size_t i = 0; i < projected.size(); ++i) {
    const Layer first = layer(i);
    op::Linear linear{.in = {in, RowKind::tokens, shape.rows},
                      .weight = stack(first.weight).at(slot),
                      .out = {projected[i], RowKind::tokens, parameter(first.weight).matrix.rows},
                      .quantize_activations = executor_.runtime_config().quantize_activations};
    if (first.bias) linear.bias = stack(*first.bias).at(slot);
    devices_.enqueue(device_, linear, {count});
  }
  input_gradient(down, count, grad_output, inner, false);
  enqueue(rowwise::GateGradient{{count * shape.columns},
                                gates,
                                ups,
                                is_interleaved ? 2 : 1,
                                Epilogue::silu_gate,
                                kind.gating,
                                inner,
                                gates,
                                ups});
  weight_gradient(down, count, inner, grad_output);
  for (size_t i = 0; i < projected.size(); ++i) weight_gradient(layer(i), count, in, projected[i]);
  if (tape_node.gradients[0].buffer == Tape::kNone) return;
  for (size_t i = 0; i < projected.size(); ++i)
    input_gradient(layer(i), count, projected[i], in, i > 0);
  enqueue(
      rowwise::Scatter{count, shape.rows, in, tokens, 1, region(tape_node.gradients[0].buffer)});
}

}  // namespace shardfit::train
