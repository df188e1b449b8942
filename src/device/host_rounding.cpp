#include "device/host_rounding.h"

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

Range scope_of(const op::Round& round, const HostCall& call, int64_t index) {
  const int64_t width = round.in.width;
  const int64_t row = index / width;
  if (round.rounding.scope == ActivationQuant::Scope::group) {
    const int64_t begin = index - index % width % round.rounding.group;
    return {begin, std::min(begin + round.rounding.group, (row + 1) * width)};
  }
  const Range rows = round.rounding.scope == ActivationQuant::Scope::sequence
                         ? sequence_rows(round.in, call, row)
                         : Range{row, row + 1};
  return {rows.begin * width, rows.end * width};
}

FakeQuantGrid grid_of(const op::Round& round, float least, float most) {
  if (!round.scale) return FakeQuantGrid::for_range(round.rounding, least, most);
  return {round.rounding.codes, host_value(*round.scale, 0),
          round.zero_point ? host_value(*round.zero_point, 0) : 0};
}

}  // namespace shardfit
