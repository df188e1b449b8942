#include "train/moves.h"

#include "base/error.h"
#include "base/overloaded.h"
#include "runtime/simple_ops.h"

namespace shardfit::train {

Aids::Aids(const Arena& arena, const Graph& model, const RuntimeConfig& sizing) {
  const TrainingInputs bytes(model, sizing);
  BumpAllocator all(arena.training_inputs);
  cache = all.allocate(bytes.cache);
  for (const Rotary& rotary : model.config.rotaries)
    angles.push_back(all.allocate(angle_bytes(rotary, sizing)));
  ones = all.allocate(bytes.ones);
  vector = all.allocate(bytes.vector);
  token_indices = all.allocate(bytes.indices);
  choice_indices = all.allocate(bytes.indices);
  targets = all.allocate(bytes.targets);
  losses = all.allocate(bytes.targets);
  all.check_fully_used();
}

Region room_of(const Site& site, const Tape& tape, ActivationId value, int device) {
  const Tape::BufferInfo& slot = tape.buffers[value];
  uint64_t offset = site.footprint().activation_offsets[value];
  for (int unit = 0; unit < slot.saved_by; ++unit) {
    if (site.device_of(unit) == device) offset += site.footprint().units[unit].saved_activations;
  }
  const Arena& arena = site.arena(device);
  return (slot.saved_by < 0 ? arena.activations : arena.saved_activations)
      .part(offset, bytes_of(slot, site.sizing()));
}

Mover::Mover(Site& site, const Learned& learned, const Tape& tape, const BatchShape& batch,
             int unit)
    : site_(site),
      learned_(learned),
      model_(site.model()),
      tape_(tape),
      batch_(batch),
      device_(site.device_of(unit)),
      arena_(site.arena(device_)),
      aids_(arena_, model_, site.sizing()),
      frozen_(site.bring_weights(unit, batch.tokens)) {}

int64_t Mover::rows(ActivationId value) const {
  if (tape_.buffers[value].rows == RowKind::tokens) return std::ssize(batch_.tokens);
  return in_window_ ? batch_.window.size() : batch_.outputs;
}

Region Mover::region(ActivationId value) const {
  if (value == Tape::kNone) return {};
  const bool is_cut = in_window_ && tape_.buffers[value].rows == RowKind::outputs;
  return room_of(site_, tape_, value, device_)
      .words((is_cut ? batch_.window : Range{0, rows(value)}).scaled(width(value)));
}

StackedWeight Mover::stack(ParameterId id) const {
  const Matrix& matrix = parameter(id).matrix;
  if (parameter(id).requires_grad) return {learned_.weights(id), matrix, matrix.bytes()};
  return {frozen_.weights.at(id), matrix, stride_of(parameter(id))};
}

std::optional<Weight> Mover::weight_if_any(const Node& step, size_t index) const {
  return index < step.parameters.size() ? std::optional(weight(step.parameters[index]))
                                        : std::nullopt;
}

Region Mover::gradient_of(ParameterId id, int64_t expert) const {
  const uint64_t bytes = parameter(id).matrix.bytes();
  return learned_.gradients(id).part(expert * bytes, bytes);
}

Region Mover::sum_for(const Tape::Gradient& gradient) {
  const Region sum = region(gradient.buffer);
  if (!gradient.accumulates) site_.fill(device_, sum, 0);
  return sum;
}

void Mover::run(const Tape::TapeNode& move) {
  const ActivationId out = move.output;
  in_window_ = tape_.buffers[out].rows == RowKind::logits;
  switch (move.kind) {
    case Tape::TapeNode::Kind::save:
      return site_.issue(device_,
                         op::CopyColumns{operand(move.inputs[0]), {0, width(out)}, 0, operand(out)},
                         rows(out));
    case Tape::TapeNode::Kind::forward:
      return forward(move);
    case Tape::TapeNode::Kind::backward:
      return backward(move);
    case Tape::TapeNode::Kind::loss:
      return issue(rowwise::Loss{{rows(out), width(out)},
                                 region(out),
                                 aids_.targets.words(batch_.window),
                                 region(move.scratch),
                                 batch_.loss_scale,
                                 aids_.losses.words(batch_.window)});
  }
}

op::MoeFfn Mover::experts_of(const node::MoeFfn& kind, const Tape::TapeNode& move) const {
  const auto bound = [&](const node::MoeFfn::Projection& given) {
    return op::MoeFfn::Projection{stack(given.weight),
                                  given.bias ? std::optional(stack(*given.bias)) : std::nullopt};
  };
  return {
      .in = operand(move.inputs[0]),
      .routed = operand(move.inputs[1]),
      .num_experts = parameter(kind.projections.front().weight).count(),
      .gate = bound(kind.projections.front()),
      .up = kind.projections.size() == 3 ? std::optional(bound(kind.projections[1])) : std::nullopt,
      .down = bound(kind.projections.back()),
      .gating = kind.gating,
      .out = operand(move.output),
      .quantize_activations = site_.sizing().quantize_activations};
}

void Mover::forward(const Tape::TapeNode& move) {
  const Node& step = *move.node;
  const Operand out = operand(move.output);
  const auto in = [&](size_t index) { return operand(move.inputs[index]); };
  const auto first_weight = [&] { return weight(step.parameters.front()); };
  using Own = std::optional<Op>;
  const Own operation = std::visit(
      Overloaded{[&](const node::Embedding& embed) -> Own {
                   Weight table = first_weight();
                   const bool gathered = frozen_.is_gathered && !embed.by_position;
                   if (gathered)
                     table.matrix = gathered_rows(table.matrix, site_.sizing().chunk_tokens);
                   return op::Embedding{table, gathered, out, embed.by_position, embed.scale};
                 },
                 [&](const node::Norm& norm) -> Own {
                   return op::Norm{in(0), first_weight(), norm.params, out, weight_if_any(step, 1)};
                 },
                 [&](const node::Linear& linear) -> Own {
                   return op::Linear{in(0),
                                     first_weight(),
                                     weight_if_any(step, 1),
                                     0,
                                     linear.epilogue,
                                     linear.epilogue == Epilogue::none ? Operand() : in(1),
                                     out,
                                     site_.sizing().quantize_activations};
                 },
                 [&](const node::Attention& attention) -> Own {
                   const LayerState& state = model_.states[attention.state];
                   return op::Attention{in(0),
                                        in(1),
                                        in(move.inputs.size() - 1),
                                        aids_.cache,
                                        kv_layout(state, site_.sizing()),
                                        state.window,
                                        attention.scale,
                                        out,
                                        0,
                                        attention.soft_cap,
                                        weight_if_any(step, 0)};
                 },
                 [&](const node::MoeFfn& experts) -> Own { return experts_of(experts, move); },
                 [&](const node::GatherRows& /*select*/) -> Own {
                   return rowwise::Gather{
                       {batch_.outputs, out.width}, in(0).region, arena_.call.outputs, out.region};
                 },
                 [](const auto& /*simple*/) { return Own(); }},
      step.kind);
  if (operation) return site_.issue(device_, *operation, rows(move.output));
  issue_simple(step, move.inputs.front(), move.inputs.back(), move.output, arena_.rope_angles);
}

void Mover::issue_simple(const Node& step, ActivationId first, ActivationId last, ActivationId out,
                         std::span<const Region> angles) {
  const Operands operands{operand(first), operand(last), operand(out), weight_if_any(step, 0)};
  for (const Op& operation : simple_ops(step.kind, operands, model_.config, angles)) {
    site_.issue(device_, operation, rows(out));
  }
}

void Mover::backward(const Tape::TapeNode& move) {
  const Node& step = *move.node;
  const int64_t count = rows(move.output);
  const Region given = region(move.output);
  const rowwise::FlatShape all{given.word_count()};
  const auto in = [&](size_t index) { return region(move.inputs[index]); };
  const auto wanted = [&](size_t index) { return region(move.gradients[index].buffer); };
  // The backward pass of scaling is the same scaling. That of RoPE is RoPE with negated angles.
  const auto run_on_gradient = [&] {
    issue_simple(step, move.output, move.output, move.gradients[0].buffer, aids_.angles);
  };
  const auto move_back = [&](const StridedSlice& from, size_t input, const StridedSlice& to,
                             bool adds) {
    site_.issue(
        device_,
        strided_copy(operand(move.output), from, operand(move.gradients[input].buffer), to, adds),
        count);
  };
  std::visit(
      Overloaded{
          [&](const node::Embedding& embed) { embed_gradient(embed, move); },
          [&](const node::Norm& norm) { norm_gradient(norm, move); },
          [&](const node::Attention& attention) { attention_gradient(attention, move); },
          [&](const node::MoeFfn& experts) { experts_gradient(experts, move); },
          [&](const node::Linear& /*linear*/) {
            Layer layer{step.parameters.front()};
            if (step.parameters.size() > 1) layer.bias = step.parameters[1];
            weight_gradient(layer, count, in(0), given);
            if (move.gradients[0].buffer == Tape::kNone) return;
            input_gradient(layer, count, given, wanted(0), move.gradients[0].accumulates);
          },
          [&](const node::PerHeadMatmul& product) { head_product_gradient(product, move); },
          [&](const node::RouterWeights& reweigh) { reweigh_gradient(reweigh, move); },
          [&](const node::WeightlessRmsNorm& norm) {
            site_.fill(device_, aids_.vector.words({0, norm.group_size}), 1);
            normalizing_gradient({norm.epsilon}, norm.group_size, move);
          },
          [&](const node::Slice& take) {
            sum_for(move.gradients[0]);
            move_back(full_slice(take.slice.columns.size()), 0, take.slice, true);
          },
          [&](const node::Concat& join) {
            for (const int input : {0, 1})
              move_back(concat_input_slice(join, input), input, full_slice(join.widths[input]),
                        false);
          },
          [&](const node::Scale& /*scale*/) { run_on_gradient(); },
          [&](const node::Rope& /*rope*/) { run_on_gradient(); },
          [&](const node::Unary& each) {
            if (each.function.kind == UnaryOp::Kind::scale) return run_on_gradient();
            issue(rowwise::UnaryGradient{all, in(0), each.function, given, wanted(0)});
          },
          [&](const node::Gate& gate) {
            issue(rowwise::GateGradient{
                all, in(0), in(1), 1, gate.function, {}, given, wanted(0), wanted(1)});
          },
          [&](const node::Route& route) {
            issue(rowwise::RouteGradient{
                {count, width(move.inputs[0])}, in(0), in(1), route.routing, given, wanted(0)});
          },
          [&](const node::MoeCombine& /*mix*/) {
            const int64_t chosen = model_.config.routing.top_k;
            issue(rowwise::MoeCombineGradient{{count * chosen, width(move.output)},
                                              in(0),
                                              in(1),
                                              chosen,
                                              given,
                                              wanted(0),
                                              wanted(1)});
          },
          [&](const node::GatherRows& /*select*/) {
            issue(rowwise::Scatter{count, width(move.output), given, arena_.call.outputs, 1,
                                   sum_for(move.gradients[0])});
          },
          [](const node::Add& /*add*/) {},
          [&](const auto& /*other*/) {
            fail<Error>("a step of kind {} has no gradient", step.kind.index());
          }},
      step.kind);
}

void Mover::weight_gradient(const Layer& layer, int64_t rows, const Region& in,
                            const Region& given) {
  if (layer.bias) add_rows_to(*layer.bias, given, rows, layer.expert);
  if (!parameter(layer.weight).requires_grad) return;
  const Matrix& matrix = parameter(layer.weight).matrix;
  issue(op::Gemm{.left = op::StridedMatrix{given, matrix.rows}.transpose(),
                 .right = {in, matrix.columns},
                 .out = {gradient_of(layer.weight, layer.expert), matrix.columns},
                 .m = matrix.rows,
                 .n = matrix.columns,
                 .k = rows,
                 .accumulate = true,
                 .quantize_activations = site_.sizing().quantize_activations});
}

void Mover::input_gradient(const Layer& layer, int64_t rows, const Region& given,
                           const Region& wanted, bool adds) {
  const Matrix& matrix = parameter(layer.weight).matrix;
  issue(op::Gemm{.left = {given, matrix.rows},
                 .out = {wanted, matrix.columns},
                 .m = rows,
                 .n = matrix.columns,
                 .k = matrix.rows,
                 .accumulate = adds,
                 .weight = stack(layer.weight).at(layer.expert),
                 .quantize_activations = site_.sizing().quantize_activations});
}

void Mover::add_rows_to(ParameterId vector, const Region& terms, int64_t rows, int64_t expert) {
  if (!parameter(vector).requires_grad) return;
  const int64_t length = parameter(vector).matrix.columns;
  issue(op::Gemm{{aids_.ones, rows},
                 {terms, length},
                 {gradient_of(vector, expert), length},
                 1,
                 length,
                 rows,
                 true});
}

void Mover::embed_gradient(const node::Embedding& kind, const Tape::TapeNode& move) {
  std::vector<int32_t> entries;
  entries.reserve(batch_.tokens.size());
  for (const TokenRecord& token : batch_.tokens) {
    entries.push_back(kind.by_position                         ? token.position
                      : token.id == model_.config.pad_token_id ? -1
                                                               : token.id);
  }
  site_.upload(device_, std::span(entries), aids_.token_indices);
  issue(rowwise::Scatter{std::ssize(entries), width(move.output), region(move.output),
                         aids_.token_indices, kind.scale,
                         gradient_of(move.node->parameters.front(), 0)});
}

void Mover::reweigh_gradient(const node::RouterWeights& kind, const Tape::TapeNode& move) {
  const std::optional<Weight> gains = weight_if_any(*move.node, 0);
  const rowwise::RouterWeights forward = router_weights_op(
      kind, {operand(move.inputs.front()), operand(move.inputs.back()), {}, gains});
  const Region wanted = region(move.gradients.back().buffer);
  const int64_t count = rows(move.output);
  issue(rowwise::RouterWeightsGradient{{count, forward.num_experts},
                                       forward,
                                       region(move.output),
                                       gains ? wanted : Region(),
                                       gains ? region(move.scratch) : wanted});
  if (gains) add_rows_to(move.node->parameters.front(), region(move.scratch), count);
}

void Mover::normalizing_gradient(const NormParams& form, int64_t length,
                                 const Tape::TapeNode& move) {
  const Region given = region(move.output);
  issue(rowwise::NormGradient{{given.word_count() / length, length},
                              region(move.inputs[0]),
                              aids_.vector,
                              form,
                              given,
                              region(move.gradients[0].buffer),
                              move.gradients[0].accumulates,
                              region(move.scratch)});
}

void Mover::norm_gradient(const node::Norm& kind, const Tape::TapeNode& move) {
  const std::vector<ParameterId>& ids = move.node->parameters;
  const Region given = region(move.output);
  const int64_t length = parameter(ids.front()).matrix.columns;
  const int64_t runs = given.word_count() / length;
  issue(rowwise::Upcast{
      {length}, weight(ids.front()), kind.params.unit_offset ? 1.0F : 0.0F, aids_.vector});
  normalizing_gradient(kind.params, length, move);
  add_rows_to(ids.front(), region(move.scratch), runs);
  if (ids.size() > 1) add_rows_to(ids[1], given, runs);
}

}  // namespace shardfit::train
