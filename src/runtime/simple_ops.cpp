#include "runtime/simple_ops.h"

#include "base/error.h"

namespace shardfit {

op::Rowwise strided_copy(const Operand& in, const StridedSlice& from, const Operand& out,
                         const StridedSlice& to, bool adds) {
  const rowwise::RowShape runs{in.width / from.period, from.columns.size()};
  return {rowwise::StridedCopy{runs, in.region, from, out.region, to, adds}, in, {}, out};
}

StridedSlice concat_input_slice(const node::Concat& concat, int input) {
  const int64_t period = concat.widths[0] + concat.widths[1];
  return {period, input == 0 ? Range{0, concat.widths[0]} : Range{concat.widths[0], period}};
}

rowwise::RouterWeights router_weights_op(const node::RouterWeights& node,
                                         const Operands& operands) {
  const std::optional<Weight>& gains = operands.weight;
  return {{1, operands.first.width / 2},
          operands.first.region,
          gains ? gains->matrix.columns : operands.last.width,
          gains ? Region() : operands.last.region,
          gains.value_or(Weight()),
          node.params,
          operands.out.region};
}

std::vector<Op> simple_ops(const node::Kind& kind, const Operands& operands,
                           const ModelConfig& model_config, std::span<const Region> angles) {
  const Operand& first = operands.first;
  const Operand& last = operands.last;
  const Operand& out = operands.out;
  const rowwise::RowShape row{1, out.width};
  const auto single_op = [](const Op& operation) { return std::vector{operation}; };
  const auto each_row = [&](const rowwise::Any& rowwise_op) {
    return single_op(op::Rowwise{rowwise_op, first, last, out});
  };
  return std::visit(
      Overloaded{
          [&](const node::Rope& rope) {
            return single_op(op::Rope{first, rope.head_dim,
                                      model_config.rotaries[rope.rotary].width(),
                                      angles[rope.rotary], out});
          },
          [&](const node::Gate& gate) {
            return single_op(op::Binary{gate.function, first, last, out});
          },
          [&](const node::Add& /*add*/) {
            return single_op(op::Binary{Epilogue::add, first, last, out});
          },
          [&](const node::Unary& activate) {
            return single_op(op::Unary{first, activate.function, out});
          },
          [&](const node::Route& route) {
            return single_op(op::Route{first, route.routing, out});
          },
          [&](const node::MoeCombine& /*mix*/) {
            return single_op(op::MoeCombine{first, last, out});
          },
          [&](const node::PerHeadMatmul& matmul) {
            return single_op(
                op::PerHeadMatmul{last, operands.weight.value(), matmul.head_rows, out});
          },
          [&](const node::Slice& slice) {
            return single_op(
                strided_copy(first, slice.slice, out, full_slice(slice.slice.columns.size())));
          },
          [&](const node::Concat& concat) {
            return std::vector<Op>{strided_copy(first, full_slice(concat.widths[0]), out,
                                                concat_input_slice(concat, 0)),
                                   strided_copy(last, full_slice(concat.widths[1]), out,
                                                concat_input_slice(concat, 1))};
          },
          [&](const node::WeightlessRmsNorm& norm) {
            return each_row(
                rowwise::WeightlessRmsNorm{{out.width / norm.group_size, norm.group_size},
                                           first.region,
                                           norm.epsilon,
                                           out.region});
          },
          [&](const node::Scale& /*scale*/) {
            return each_row(rowwise::Scale{row, first.region, operands.weight.value(), out.region});
          },
          [&](const node::SigmoidGate& /*gate*/) {
            return each_row(
                rowwise::SigmoidGate{row, first.region, first.width == 1, last.region, out.region});
          },
          [&](const node::GroupedTopK& grouped_top_k) {
            return each_row(rowwise::GroupedTopK{row, first.region, operands.weight.value(),
                                                 grouped_top_k.grouping, out.region});
          },
          [&](const node::RouterWeights& router_weights) {
            return each_row(router_weights_op(router_weights, operands));
          },
          [&](const auto& /*other*/) -> std::vector<Op> {
            fail<Error>("a step of kind {} is not a simple one", kind.index());
          }},
      kind);
}

}  // namespace shardfit
