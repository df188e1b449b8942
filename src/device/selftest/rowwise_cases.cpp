// The `OpTest` builders for the row-wise ops of a forward pass.

#include "device/selftest/op_test.h"

namespace shardfit {

// Returns an op that is sized for one token. The caller sets its output.
rowwise::RouterWeights OpTest::router_weights_op(int64_t num_experts, RowKind rows,
                                                 bool by_scores) {
  const MoeTestConfig config{.num_experts = num_experts, .top_k = 2, .rows = rows};
  return {{1, config.top_k},
          add(random_routing(config)),
          num_experts,
          by_scores ? input(rows, num_experts).region : Region(),
          by_scores ? Weight() : weight({Encoding::f16, 1, num_experts}, 2),
          by_scores ? RouterWeightParams{true, 2.5F} : RouterWeightParams()};
}

void OpTest::rowwise_forward_ops(int64_t width, int64_t groups, RowKind rows) {
  const int64_t all = width * groups;
  const Operand in = input(rows, all);
  const auto add_rowwise = [&](int64_t out_width, const auto& make_op) {
    const Operand out = output(rows, out_width);
    ops_.emplace_back(op::Rowwise{make_op(out.region), in, {}, out});
  };
  for (const bool deinterleave : {false, true}) {
    add_rowwise(all + 3 * groups, [&](const Region& out) {
      return rowwise::StridedCopy{{groups, width},
                                  in.region,
                                  {width, {0, width}, deinterleave},
                                  out,
                                  {width + 3, {2, width + 2}},
                                  deinterleave};
    });
  }
  add_rowwise(all, [&](const Region& out) {
    return rowwise::WeightlessRmsNorm{{groups, width}, in.region, 1e-2F, out};
  });
  add_rowwise(all, [&](const Region& out) {
    return rowwise::Scale{{1, all}, in.region, weight({Encoding::bf16, 1, 1}, 2), out};
  });
  add_rowwise(all, [&](const Region& out) { return rowwise::ExactGelu{{1, all}, in.region, out}; });
  for (const bool has_one_gate : {false, true}) {
    add_rowwise(all, [&](const Region& out) {
      return rowwise::SigmoidGate{
          {1, all}, input(rows, has_one_gate ? 1 : all).region, has_one_gate, in.region, out};
    });
  }
  add_rowwise(all, [&](const Region& out) {
    return rowwise::GroupedTopK{
        {1, all}, in.region, weight({Encoding::f32, 1, all}, 1), {groups, (groups + 1) / 2}, out};
  });
  for (const bool by_scores : {false, true}) {
    add_rowwise(4, [&](const Region& out) {
      rowwise::RouterWeights router_weights = router_weights_op(all, rows, by_scores);
      router_weights.params.local_experts = {1, all};
      router_weights.out = out;
      return router_weights;
    });
  }
}

}  // namespace shardfit
