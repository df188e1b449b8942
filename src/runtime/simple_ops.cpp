#include "runtime/simple_ops.h"

#include "base/error.h"

namespace shardfit {

op::Rowwise move_stripes(const Operand& in, const StridedSlice& from, const Operand& out,
                         const StridedSlice& to, bool adds) {
  const rowwise::RowShape runs{in.width / from.period, from.columns.size()};
  return {rowwise::StridedCopy{runs, in.region, from, out.region, to, adds}, in, {}, out};
}

StridedSlice stripes_of(const node::Concat& join, int input) {
  const int64_t period = join.widths[0] + join.widths[1];
  return {period, input == 0 ? Range{0, join.widths[0]} : Range{join.widths[0], period}};
}

rowwise::RouterWeights reweigh_rule(const node::RouterWeights& step, const Operands& operands) {
  const std::optional<Weight>& gains = operands.weight;
  return {{1, operands.first.width / 2},
          operands.first.region,
          gains ? gains->matrix.columns : operands.last.width,
          gains ? Region() : operands.last.region,
          gains.value_or(Weight()),
          step.params,
          operands.out.region};
}

std::vector<Op> simple_ops(const node::Kind& kind, const Operands& operands,
                           const ModelConfig& spec, std::span<const Region> angles) {
  const Operand& first = operands.first;
  const Operand& last = operands.last;
  const Operand& out = operands.out;
  const rowwise::RowShape row{1, out.width};
  const auto one = [](const Op& operation) { return std::vector{operation}; };
  const auto each_row = [&](const rowwise::Any& any) {
    return one(op::Rowwise{any, first, last, out});
  };
  return std::visit(
      Overloaded{
          [&](const node::Rope& rope) {
            return one(op::Rope{first, rope.head_dim, spec.rotaries[rope.rotary].width(),
                                angles[rope.rotary], out});
          },
          [&](const node::Gate& gate) {
            return one(op::Binary{gate.function, first, last, out});
          },
          [&](const node::Add& /*add*/) {
            return one(op::Binary{Epilogue::add, first, last, out});
          },
          [&](const node::Unary& each) {
            return one(op::Unary{first, each.function, out});
          },
          [&](const node::Route& route) {
            return one(op::Route{first, route.routing, out});
          },
          [&](const node::MoeCombine& /*mix*/) {
            return one(op::MoeCombine{first, last, out});
          },
          [&](const node::PerHeadMatmul& product) {
            return one(op::PerHeadMatmul{last, operands.weight.value(), product.head_rows, out});
          },
          [&](const node::Slice& take) {
            return one(move_stripes(first, take.slice, out, whole_runs(take.slice.columns.size())));
          },
          [&](const node::Concat& join) {
            return std::vector<Op>{
                move_stripes(first, whole_runs(join.widths[0]), out, stripes_of(join, 0)),
                move_stripes(last, whole_runs(join.widths[1]), out, stripes_of(join, 1))};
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
          [&](const node::GroupedTopK& rank) {
            return each_row(rowwise::GroupedTopK{row, first.region, operands.weight.value(),
                                                 rank.grouping, out.region});
          },
          [&](const node::RouterWeights& reweigh) {
            return each_row(reweigh_rule(reweigh, operands));
          },
          [&](const auto& /*other*/) -> std::vector<Op> {
            fail<Error>("a step of kind {} is not a simple one", kind.index());
          }},
      kind);
}

}  // namespace shardfit
