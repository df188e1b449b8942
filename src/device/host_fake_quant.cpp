#include "device/host_fake_quant.h"

#include <algorithm>

namespace shardfit {
namespace {

Range sequence_rows(const Operand& operand, const HostCall& call, int64_t row) {
  const auto token = [&](int64_t at) {
    return operand.rows == RowKind::tokens ? at : call.output_token(at);
  };
  const auto belongs = [&](int64_t at) { return call.same_sequence(token(at), token(row)); };
  Range rows{row, row + 1};
  while (rows.begin > 0 && belongs(rows.begin - 1)) --rows.begin;
  while (rows.end < call.rows(operand) && belongs(rows.end)) ++rows.end;
  return rows;
}

}  // namespace

Range quant_scope_of(const op::FakeQuant& fake_quant, const HostCall& call, int64_t index) {
  const int64_t width = fake_quant.in.width;
  const int64_t row = index / width;
  if (fake_quant.params.scope == ActivationQuant::Scope::group) {
    const int64_t begin = index - index % width % fake_quant.params.group;
    return {begin, std::min(begin + fake_quant.params.group, (row + 1) * width)};
  }
  const Range rows = fake_quant.params.scope == ActivationQuant::Scope::sequence
                         ? sequence_rows(fake_quant.in, call, row)
                         : Range{row, row + 1};
  return {rows.begin * width, rows.end * width};
}

FakeQuantGrid quant_grid_of(const op::FakeQuant& fake_quant, float min_value, float max_value) {
  if (!fake_quant.scale) return FakeQuantGrid::for_range(fake_quant.params, min_value, max_value);
  return {fake_quant.params.codes, host_value(*fake_quant.scale, 0),
          fake_quant.zero_point ? host_value(*fake_quant.zero_point, 0) : 0};
}

}  // namespace shardfit
