#include "train/lowering/tape_lowering.h"

#include "base/error.h"
#include "base/overloaded.h"

namespace shardfit::train {

TrainBuffers::TrainBuffers(Executor& executor, int device) {
  const Graph& model = executor.model();
  const RuntimeConfig& runtime_config = executor.runtime_config();
  const TrainingInputs bytes(model, runtime_config);
  BumpAllocator allocator(executor.devices().arena(device).training_inputs);
  kv_cache = allocator.allocate(bytes.cache);
  for (const Rotary& rotary : model.config.rotaries)
    inverse_angles.push_back(allocator.allocate(angle_bytes(rotary, runtime_config)));
  ones = allocator.allocate(bytes.ones);
  vector = allocator.allocate(bytes.vector);
  token_indices = allocator.allocate(bytes.indices);
  routing_indices = allocator.allocate(bytes.indices);
  targets = allocator.allocate(bytes.targets);
  losses = allocator.allocate(bytes.targets);
  allocator.check_fully_used();
}

TapeLowering::TapeLowering(Executor& executor, const OptimizerState& optimizer,
                           const BatchShape& batch, const UnitPass& pass)
    : executor_(executor),
      devices_(executor.devices()),
      optimizer_(optimizer),
      model_(executor.model()),
      tape_(executor.tape()),
      batch_(batch),
      pass_(pass),
      device_(pass.device),
      buffers_(executor, device_) {}

int64_t TapeLowering::rows(ActivationId activation) const {
  return batch_.launch.count(in_logit_window_ ? RowKind::logits : tape_.buffers[activation].rows);
}

Region TapeLowering::region(ActivationId activation) const {
  if (activation == Tape::kNone) return {};
  const bool is_windowed = in_logit_window_ && tape_.buffers[activation].rows == RowKind::outputs;
  const Range filled = is_windowed ? batch_.launch.logits : Range{0, rows(activation)};
  return operand(activation).region.words(filled.scaled(width(activation)));
}

StackedWeight TapeLowering::stack(ParameterId id) const {
  const Matrix& matrix = parameter(id).matrix;
  if (parameter(id).requires_grad) return {optimizer_.weights(id), matrix, matrix.bytes()};
  return pass_.frozen_weights.at(id);
}

void TapeLowering::gemm(op::Gemm matmul) {
  matmul.quantize_activations = executor_.runtime_config().quantize_activations;
  enqueue(matmul);
}

Region TapeLowering::gradient_of(ParameterId id, int64_t expert) const {
  const uint64_t bytes = parameter(id).matrix.bytes();
  return optimizer_.gradients(id).part(expert * bytes, bytes);
}

Region TapeLowering::accumulator_for(const Tape::Gradient& gradient) {
  const Region sum = region(gradient.buffer);
  if (!gradient.accumulates) devices_.fill(device_, sum, 0);
  return sum;
}

NodeBinding TapeLowering::bind(std::span<const ActivationId> inputs, ActivationId out) const {
  NodeBinding binding{.out = operand(out),
                      .weight = [this](ParameterId id) { return stack(id); },
                      .rope_angles = devices_.arena(device_).rope_angles,
                      .state = buffers_.kv_cache,
                      .expert_slots = pass_.expert_slots,
                      .is_gathered = pass_.is_gathered};
  for (const ActivationId input : inputs) binding.inputs.push_back(operand(input));
  return binding;
}

void TapeLowering::run(const Tape::TapeNode& tape_node) {
  const std::vector<ActivationId>& in = tape_node.inputs;
  const ActivationId out = tape_node.output;
  in_logit_window_ = tape_.buffers[out].rows == RowKind::logits;
  switch (tape_node.kind) {
    case Tape::TapeNode::Kind::save:
      return enqueue(op::CopyColumns{operand(in[0]), {0, width(out)}, 0, operand(out)});
    case Tape::TapeNode::Kind::add:
      return enqueue(op::Binary{Epilogue::add, operand(in[0]), operand(in[1]), operand(out)});
    case Tape::TapeNode::Kind::forward:
      return executor_.run_node(pass_, *tape_node.node, bind(in, out), batch_.launch);
    case Tape::TapeNode::Kind::backward:
      return backward(tape_node);
    case Tape::TapeNode::Kind::loss:
      return enqueue(rowwise::Loss{{rows(out), width(out)},
                                   region(out),
                                   buffers_.targets.words(batch_.launch.logits),
                                   region(tape_node.scratch),
                                   batch_.loss_scale,
                                   buffers_.losses.words(batch_.launch.logits)});
  }
}

void TapeLowering::backward(const Tape::TapeNode& tape_node) {
  const Node& node = *tape_node.node;
  const int64_t count = rows(tape_node.output);
  const Region grad_output = region(tape_node.output);
  const rowwise::FlatShape all{grad_output.word_count()};
  const auto in = [&](size_t index) { return region(tape_node.inputs[index]); };
  const auto grad_input = [&](size_t index) { return region(tape_node.gradients[index].buffer); };
  // The backward pass of scaling is the same scaling. That of RoPE is RoPE with negated angles.
  const auto run_on_gradient = [&] {
    NodeBinding binding = bind({&tape_node.output, 1}, tape_node.gradients[0].buffer);
    binding.rope_angles = buffers_.inverse_angles;
    executor_.run_node(pass_, node, binding, batch_.launch);
  };
  const auto copy_gradient = [&](const StridedSlice& from, size_t input, const StridedSlice& to,
                                 bool adds) {
    enqueue(strided_copy(operand(tape_node.output), from,
                         operand(tape_node.gradients[input].buffer), to, adds));
  };
  std::visit(
      Overloaded{
          [&](const node::Embedding& embed) { embedding_backward(embed, tape_node); },
          [&](const node::Norm& norm) { norm_backward(norm, tape_node); },
          [&](const node::Attention& attention) { attention_backward(attention, tape_node); },
          [&](const node::MoeFfn& experts) { moe_backward(experts, tape_node); },
          [&](const node::Linear& /*linear*/) {
            Layer layer{node.parameters.front()};
            if (node.parameters.size() > 1) layer.bias = node.parameters[1];
            weight_gradient(layer, count, in(0), grad_output);
            if (tape_node.gradients[0].buffer == Tape::kNone) return;
            input_gradient(layer, count, grad_output, grad_input(0),
                           tape_node.gradients[0].accumulates);
          },
          [&](const node::PerHeadMatmul& matmul) { per_head_matmul_backward(matmul, tape_node); },
          [&](const node::RouterWeights& /*kind*/) { router_weights_backward(tape_node); },
          [&](const node::WeightlessRmsNorm& norm) {
            devices_.fill(device_, buffers_.vector.words({0, norm.group_size}), 1);
            normalize_backward({norm.epsilon}, norm.group_size, tape_node);
          },
          [&](const node::Slice& slice) {
            accumulator_for(tape_node.gradients[0]);
            copy_gradient(full_slice(slice.slice.columns.size()), 0, slice.slice, true);
          },
          [&](const node::Concat& concat) {
            for (const int input : {0, 1})
              copy_gradient(concat_input_slice(concat, input), input,
                            full_slice(concat.widths[input]), false);
          },
          [&](const node::Scale& /*scale*/) { run_on_gradient(); },
          [&](const node::Rope& /*rope*/) { run_on_gradient(); },
          [&](const node::Unary& each) {
            if (each.function.kind == UnaryOp::Kind::scale) return run_on_gradient();
            enqueue(rowwise::UnaryGradient{all, in(0), each.function, grad_output, grad_input(0)});
          },
          [&](const node::ExactGelu& /*kind*/) {
            enqueue(rowwise::ExactGeluGradient{all, in(0), grad_output, grad_input(0)});
          },
          [&](const node::Gate& gate) {
            enqueue(rowwise::GateGradient{all,
                                          in(0),
                                          in(1),
                                          1,
                                          gate.function,
                                          {},
                                          grad_output,
                                          grad_input(0),
                                          grad_input(1)});
          },
          [&](const node::Route& route) {
            enqueue(rowwise::RouteGradient{{count, width(tape_node.inputs[0])},
                                           in(0),
                                           in(1),
                                           route.routing,
                                           grad_output,
                                           grad_input(0)});
          },
          [&](const node::MoeCombine& /*combine*/) {
            const int64_t top_k = model_.config.routing.top_k;
            enqueue(rowwise::MoeCombineGradient{{count * top_k, width(tape_node.output)},
                                                in(0),
                                                in(1),
                                                top_k,
                                                grad_output,
                                                grad_input(0),
                                                grad_input(1)});
          },
          [&](const node::GatherRows& /*gather*/) {
            enqueue(rowwise::Scatter{count, width(tape_node.output), grad_output,
                                     devices_.arena(device_).call.outputs, 1,
                                     accumulator_for(tape_node.gradients[0])});
          },
          [](const node::Add& /*add*/) {},
          [&](const auto& /*other*/) {
            fail<Error>("a node of kind {} has no gradient", node.kind.index());
          }},
      node.kind);
}

void TapeLowering::weight_gradient(const Layer& layer, int64_t rows, const Region& in,
                                   const Region& grad_output) {
  if (layer.bias) accumulate_vector_gradient(*layer.bias, grad_output, rows, layer.expert);
  if (!parameter(layer.weight).requires_grad) return;
  const Matrix& matrix = parameter(layer.weight).matrix;
  gemm({.left = op::StridedMatrix{grad_output, matrix.rows}.transpose(),
        .right = {in, matrix.columns},
        .out = {gradient_of(layer.weight, layer.expert), matrix.columns},
        .m = matrix.rows,
        .n = matrix.columns,
        .k = rows,
        .accumulate = true});
}

void TapeLowering::input_gradient(const Layer& layer, int64_t rows, const Region& grad_output,
                                  const Region& grad_input, bool adds) {
  const Matrix& matrix = parameter(layer.weight).matrix;
  gemm({.left = {grad_output, matrix.rows},
        .out = {grad_input, matrix.columns},
        .m = rows,
        .n = matrix.columns,
        .k = matrix.rows,
        .accumulate = adds,
        .weight = stack(layer.weight).at(layer.slot)});
}

void TapeLowering::accumulate_vector_gradient(ParameterId vector, const Region& terms, int64_t rows,
                                              int64_t expert) {
  if (!parameter(vector).requires_grad) return;
  const int64_t length = parameter(vector).matrix.columns;
  enqueue(op::Gemm{{buffers_.ones, rows},
                   {terms, length},
                   {gradient_of(vector, expert), length},
                   1,
                   length,
                   rows,
                   true});
}

void TapeLowering::embedding_backward(const node::Embedding& kind,
                                      const Tape::TapeNode& tape_node) {
  std::vector<int32_t> entries;
  entries.reserve(batch_.tokens.size());
  for (const TokenRecord& token : batch_.tokens) {
    entries.push_back(kind.by_position                         ? token.position
                      : token.id == model_.config.pad_token_id ? -1
                                                               : token.id);
  }
  devices_.upload(device_, std::span(entries), buffers_.token_indices);
  enqueue(rowwise::Scatter{std::ssize(entries), width(tape_node.output), region(tape_node.output),
                           buffers_.token_indices, kind.scale,
                           gradient_of(tape_node.node->parameters.front(), 0)});
}

void TapeLowering::router_weights_backward(const Tape::TapeNode& tape_node) {
  const bool has_gains = !tape_node.node->parameters.empty();
  const rowwise::RouterWeights forward =
      router_weights_op(*tape_node.node, bind(tape_node.inputs, tape_node.output));
  const Region grad_input = region(tape_node.gradients.back().buffer);
  const int64_t count = rows(tape_node.output);
  enqueue(rowwise::RouterWeightsGradient{{count, forward.num_experts},
                                         forward,
                                         region(tape_node.output),
                                         has_gains ? grad_input : Region(),
                                         has_gains ? region(tape_node.scratch) : grad_input});
  if (has_gains)
    accumulate_vector_gradient(tape_node.node->parameters.front(), region(tape_node.scratch),
                               count);
}

void TapeLowering::normalize_backward(const NormParams& params, int64_t length,
                                      const Tape::TapeNode& tape_node) {
  const Region grad_output = region(tape_node.output);
  enqueue(rowwise::NormGradient{{grad_output.word_count() / length, length},
                                region(tape_node.inputs[0]),
                                buffers_.vector,
                                params,
                                grad_output,
                                region(tape_node.gradients[0].buffer),
                                tape_node.gradients[0].accumulates,
                                region(tape_node.scratch)});
}

void TapeLowering::norm_backward(const node::Norm& kind, const Tape::TapeNode& tape_node) {
  const std::vector<ParameterId>& ids = tape_node.node->parameters;
  const Region grad_output = region(tape_node.output);
  const int64_t length = parameter(ids.front()).matrix.columns;
  const int64_t runs = grad_output.word_count() / length;
  enqueue(rowwise::Upcast{
      {length}, weight(ids.front()), kind.params.unit_offset ? 1.0F : 0.0F, buffers_.vector});
  normalize_backward(kind.params, length, tape_node);
  accumulate_vector_gradient(ids.front(), region(tape_node.scratch), runs);
  if (ids.size() > 1) accumulate_vector_gradient(ids[1], grad_output, runs);
}

}  // namespace shardfit::train
