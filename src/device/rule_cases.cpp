// The `OpTest` builders for the row-wise ops of a forward pass.

#include "device/step_case.h"

namespace shardfit {

// Returns an op that is sized for one token. The caller sets its output.
rule::Reweigh StepCase::reweighing(int64_t experts, RowKind rows, bool by_scores) {
  const ExpertsCase given{.experts = experts, .chosen = 2, .rows = rows};
  return {{1, given.chosen},
          add(random_choices(given)),
          experts,
          by_scores ? input(rows, experts).region : Region(),
          by_scores ? Weight() : weight({Encoding::f16, 1, experts}, 2),
          by_scores ? RouterWeightParams{true, 2.5F} : RouterWeightParams()};
}

void StepCase::forward_rules(int64_t width, int64_t runs, RowKind rows) {
  const int64_t all = width * runs;
  const Operand in = input(rows, all);
  const auto each_row = [&](int64_t out_width, const auto& rule_for) {
    const Operand out = output(rows, out_width);
    ops_.emplace_back(op::EachRow{rule_for(out.region), in, {}, out});
  };
  for (const bool unzipped : {false, true}) {
    each_row(all + 3 * runs, [&](const Region& out) {
      return rule::MoveStripes{
          {runs, width}, in.region, {width, {0, width}, unzipped}, out, {width + 3, {2, width + 2}},
          unzipped};
    });
  }
  each_row(all, [&](const Region& out) {
    return rule::Normalize{{runs, width}, in.region, 1e-2F, out};
  });
  each_row(all, [&](const Region& out) {
    return rule::Scale{{1, all}, in.region, weight({Encoding::bf16, 1, 1}, 2), out};
  });
  for (const bool has_one_gate : {false, true}) {
    each_row(all, [&](const Region& out) {
      return rule::SigmoidGate{
          {1, all}, input(rows, has_one_gate ? 1 : all).region, has_one_gate, in.region, out};
    });
  }
  each_row(all, [&](const Region& out) {
    return rule::RankExperts{
        {1, all}, in.region, weight({Encoding::f32, 1, all}, 1), {runs, (runs + 1) / 2}, out};
  });
  for (const bool by_scores : {false, true}) {
    each_row(4, [&](const Region& out) {
      rule::Reweigh reweigh = reweighing(all, rows, by_scores);
      reweigh.form.local_experts = {1, all};
      reweigh.out = out;
      return reweigh;
    });
  }
}

}  // namespace shardfit
