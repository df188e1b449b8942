// Lowers the backward pass of MoE layers.
#include <algorithm>
#include <numeric>

#include "train/moves.h"

namespace shardfit::train {

// The host sorts the routed tokens by expert. Each expert's backward pass is then ordinary GEMMs.
void Mover::experts_gradient(const node::MoeFfn& kind, const Tape::TapeNode& move) {
  const int64_t chosen = model_.config.routing.top_k;
  std::vector<RoutedExpert> choices(rows(move.output) * chosen);
  site_.download(device_, region(move.inputs[1]), std::span(choices));
  const auto expert_of = [&](int32_t choice) {
    return static_cast<int64_t>(choices[choice].expert);
  };
  std::vector<int32_t> order(choices.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, expert_of);
  std::vector<int32_t> tokens(order.size());
  std::ranges::transform(order, tokens.begin(),
                         [&](int32_t choice) { return static_cast<int32_t>(choice / chosen); });
  site_.upload(device_, std::span(order), aids_.choice_indices);
  site_.upload(device_, std::span(tokens), aids_.token_indices);

  sum_for(move.gradients[0]);
  for (Range sorted; sorted.end < std::ssize(order);) {
    const int64_t expert = expert_of(order[sorted.end]);
    sorted = {sorted.end, std::ranges::upper_bound(order, expert, {}, expert_of) - order.begin()};
    expert_gradient(kind, move, expert, sorted);
  }
}

// An expert's intermediate activations are never saved, so they are recomputed here.
void Mover::expert_gradient(const node::MoeFfn& kind, const Tape::TapeNode& move, int64_t expert,
                            Range sorted) {
  const int64_t count = sorted.size();
  const ExpertScratchWidths widths(model_, kind);
  const Matrix& shape = parameter(kind.projections.back().weight).matrix;
  Region rest = region(move.scratch);
  const auto take = [&](int64_t each) {
    const Region array = rest.words({0, count * each});
    rest = rest.words_from(count * each);
    return array;
  };
  const Region in = take(widths.outer);
  const Region given = take(widths.outer);
  const Region inner = take(widths.inner);
  const bool is_interleaved = kind.projections.size() == 2;
  const Region gates = take(is_interleaved ? 2 * widths.inner : widths.inner);
  const Region ups = is_interleaved ? gates.words_from(1) : take(widths.inner);
  const auto layer = [&](size_t index) {
    return Layer{kind.projections[index].weight, kind.projections[index].bias, expert};
  };
  const Layer down = layer(kind.projections.size() - 1);
  const std::vector<Region> products =
      is_interleaved ? std::vector{gates} : std::vector{gates, ups};

  const Region tokens = aids_.token_indices.words(sorted);
  issue(rowwise::Gather{{count, shape.rows}, region(move.inputs[0]), tokens, in});
  issue(rowwise::Gather{
      {count, shape.rows}, region(move.output), aids_.choice_indices.words(sorted), given});
  for (size_t i = 0; i < products.size(); ++i) {
    const Layer first = layer(i);
    op::Linear linear{.in = {in, RowKind::tokens, shape.rows},
                      .weight = stack(first.weight).at(expert),
                      .out = {products[i], RowKind::tokens, parameter(first.weight).matrix.rows},
                      .quantize_activations = site_.sizing().quantize_activations};
    if (first.bias) linear.bias = stack(*first.bias).at(expert);
    site_.issue(device_, linear, count);
  }
  input_gradient(down, count, given, inner, false);
  issue(rowwise::GateGradient{{count * shape.columns},
                              gates,
                              ups,
                              is_interleaved ? 2 : 1,
                              Epilogue::silu_gate,
                              kind.gating,
                              inner,
                              gates,
                              ups});
  weight_gradient(down, count, inner, given);
  for (size_t i = 0; i < products.size(); ++i) weight_gradient(layer(i), count, in, products[i]);
  if (move.gradients[0].buffer == Tape::kNone) return;
  for (size_t i = 0; i < products.size(); ++i)
    input_gradient(layer(i), count, products[i], in, i > 0);
  issue(rowwise::Scatter{count, shape.rows, in, tokens, 1, region(move.gradients[0].buffer)});
}

}  // namespace shardfit::train
