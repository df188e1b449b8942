#include "runtime/lower_node.h"

#include "base/error.h"

namespace shardfit {
namespace {

op::MoeFfn moe_op(const node::MoeFfn& kind, const NodeBinding& binding, const Graph& model,
                  const RuntimeConfig& config) {
  const auto bind = [&](const node::MoeFfn::Projection& projection) {
    op::MoeFfn::Projection bound{binding.weight(projection.weight)};
    if (projection.bias) bound.bias = binding.weight(*projection.bias);
    const std::optional<FakeQuantRule>& rule = model.parameters[projection.weight].input_quant;
    if (rule && projection.quantizes_input) {
      bound.input_quant = rule->format.quantization;
      if (!rule->parameters.empty()) bound.scale = binding.weight(rule->parameters[0]);
      if (rule->parameters.size() > 1) bound.zero_point = binding.weight(rule->parameters[1]);
    }
    return bound;
  };
  return {
      .in = binding.inputs[0],
      .routed = binding.inputs[1],
      .num_experts = model.parameters[kind.projections.front().weight].count(),
      .gate = bind(kind.projections.front()),
      .up = kind.projections.size() == 3 ? std::optional(bind(kind.projections[1])) : std::nullopt,
      .down = bind(kind.projections.back()),
      .gating = kind.gating,
      .slots = binding.expert_slots,
      .out = binding.out,
      .quantize_activations = config.quantize_activations};
}

}  // namespace

op::Rowwise strided_copy(const Operand& in, const StridedSlice& from, const Operand& out,
                         const StridedSlice& to, bool adds) {
  const rowwise::RowShape runs{in.width / from.period, from.columns.size()};
  return {rowwise::StridedCopy{runs, in.region, from, out.region, to, adds}, in, {}, out};
}

StridedSlice concat_input_slice(const node::Concat& concat, int input) {
  const int64_t period = concat.widths[0] + concat.widths[1];
  return {period, input == 0 ? Range{0, concat.widths[0]} : Range{concat.widths[0], period}};
}

rowwise::RouterWeights router_weights_op(const Node& node, const NodeBinding& binding) {
  const Operand& routed = binding.inputs.front();
  const Operand& scores = binding.inputs.back();
  const bool has_gains = !node.parameters.empty();
  const Weight gains = has_gains ? binding.weight(node.parameters[0]).at(0) : Weight();
  return {{1, routed.width / 2},
          routed.region,
          has_gains ? gains.matrix.columns : scores.width,
          has_gains ? Region() : scores.region,
          gains,
          std::get<node::RouterWeights>(node.kind).params,
          binding.out.region};
}

std::vector<Op> lower_node(const Node& node, const NodeBinding& binding, const Graph& model,
                           const RuntimeConfig& config) {
  const std::vector<Operand>& in = binding.inputs;
  const Operand& out = binding.out;
  const rowwise::RowShape row{1, out.width};
  const auto weight = [&](size_t index) { return binding.weight(node.parameters[index]).at(0); };
  const auto weight_if_any = [&](size_t index) {
    return index < node.parameters.size() ? std::optional(weight(index)) : std::nullopt;
  };
  std::vector<Op> ops;
  const auto emit = [&](const Op& operation) { ops.push_back(operation); };
  const auto emit_rowwise = [&](const rowwise::Any& one_row) {
    emit(op::Rowwise{one_row, in.front(), in.back(), out});
  };
  const Overloaded lower{
      [&](const node::Embedding& kind) {
        emit(op::Embedding{weight(0), binding.is_gathered, out, kind.by_position, kind.scale,
                           kind.local_rows});
      },
      [&](const node::Linear& kind) {
        emit(op::Linear{in[0], weight(0), weight_if_any(1), binding.first_column, kind.epilogue,
                        in.size() > 1 ? in[1] : Operand(), out,
                        may_quantize_input(model, node, config)});
      },
      [&](const node::Attention& kind) {
        const LayerState& state = model.states[kind.state];
        emit(op::Attention{in[0], in[1], in.back(), binding.state, kv_layout(state, config),
                           state.window, kind.scale, out, ring_pages(state, config), kind.soft_cap,
                           weight_if_any(0), config.quantize_activations});
      },
      [&](const node::MoeFfn& kind) { emit(moe_op(kind, binding, model, config)); },
      [&](const node::CausalConv1d& /*kind*/) {
        emit(op::CausalConv1d{in[0], weight(0), binding.state, out});
      },
      [&](const node::GatedDeltaNet& kind) {
        emit(op::GatedDeltaNet{in[0], in[1], in[2], in[3], in[4], weight(0), weight(1), kind.heads,
                               binding.state, out});
      },
      [&](const node::Norm& kind) {
        emit(op::Norm{in[0], weight(0), kind.params, out, weight_if_any(1)});
      },
      [&](const node::FakeQuant& kind) {
        emit(op::FakeQuant{in[0], kind.params, weight_if_any(0), weight_if_any(1), out});
      },
      [&](const node::GatherRows& /*kind*/) {
        emit(op::GatherRows{in[0], out});
      },
      [&](const node::Copy& kind) {
        emit(op::CopyColumns{in.empty() ? Operand{.rows = out.rows} : in[0], kind.columns,
                             kind.first_column, out});
      },
      [&](const node::Rope& kind) {
        emit(op::Rope{in[0], kind.head_dim, model.config.rotaries[kind.rotary].width(),
                      binding.rope_angles[kind.rotary], out});
      },
      [&](const node::Gate& kind) {
        emit(op::Binary{kind.function, in[0], in[1], out});
      },
      [&](const node::Add& /*kind*/) {
        emit(op::Binary{Epilogue::add, in[0], in[1], out});
      },
      [&](const node::Unary& kind) {
        emit(op::Unary{in[0], kind.function, out});
      },
      [&](const node::Route& kind) {
        emit(op::Route{in[0], kind.routing, out});
      },
      [&](const node::MoeCombine& /*kind*/) {
        emit(op::MoeCombine{in[0], in[1], out});
      },
      [&](const node::PerHeadMatmul& kind) {
        emit(op::PerHeadMatmul{in.back(), weight(0), kind.head_rows, out});
      },
      [&](const node::Slice& kind) {
        emit(strided_copy(in[0], kind.slice, out, full_slice(kind.slice.columns.size())));
      },
      [&](const node::Concat& kind) {
        for (const int input : {0, 1})
          emit(strided_copy(in[input], full_slice(kind.widths[input]), out,
                            concat_input_slice(kind, input)));
      },
      [&](const node::WeightlessRmsNorm& kind) {
        emit_rowwise(rowwise::WeightlessRmsNorm{{out.width / kind.group_size, kind.group_size},
                                                in[0].region,
                                                kind.epsilon,
                                                out.region});
      },
      [&](const node::ExactGelu& /*kind*/) {
        emit_rowwise(rowwise::ExactGelu{row, in[0].region, out.region});
      },
      [&](const node::Scale& /*kind*/) {
        emit_rowwise(rowwise::Scale{row, in[0].region, weight(0), out.region});
      },
      [&](const node::SigmoidGate& /*kind*/) {
        emit_rowwise(
            rowwise::SigmoidGate{row, in[0].region, in[0].width == 1, in[1].region, out.region});
      },
      [&](const node::GroupedTopK& kind) {
        emit_rowwise(rowwise::GroupedTopK{row, in[0].region, weight(0), kind.grouping, out.region});
      },
      [&](const node::RouterWeights& /*kind*/) { emit_rowwise(router_weights_op(node, binding)); },
      [&](const auto& /*communication*/) {
        fail<Error>("a node of kind {} has no ops", node.kind.index());
      }};
  std::visit(lower, node.kind);
  return ops;
}

}  // namespace shardfit
