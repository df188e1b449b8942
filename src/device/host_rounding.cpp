#include "device/host_rounding.h"

#include <algorithm>

namespace shardfit {
namespace {

float only_value(const Weight& weight) {
  float value = 0;
  decode_tile(weight.matrix, host_address(weight.region), {0, 1}, {0, 1}, &value);
  return value;
}

Range sequence_rows(const Operand& operand, const HostCall& call, int64_t row) {
  const auto sequence = [&](int64_t at) {
    return call.token(operand.rows == Rows::tokens ? at : call.output_token(at)).page_table;
  };
  Range rows{row, row + 1};
  while (rows.begin > 0 && sequence(rows.begin - 1) == sequence(row)) --rows.begin;
  while (rows.end < call.rows(operand) && sequence(rows.end) == sequence(row)) ++rows.end;
  return rows;
}

}  // namespace

Range scope_of(const op::Round& round, const HostCall& call, int64_t index) {
  const int64_t width = round.in.width;
  const int64_t row = index / width;
  if (round.rounding.scope == InputRounding::Scope::group) {
    const int64_t begin = index - index % width % round.rounding.group;
    return {begin, std::min(begin + round.rounding.group, (row + 1) * width)};
  }
  const Range rows = round.rounding.scope == InputRounding::Scope::sequence
                         ? sequence_rows(round.in, call, row)
                         : Range{row, row + 1};
  return {rows.begin * width, rows.end * width};
}

RoundingGrid grid_of(const op::Round& round, float least, float most) {
  if (!round.scale) return RoundingGrid::spanning(round.rounding, least, most);
  return {round.rounding.codes, only_value(*round.scale),
          round.zero_point ? only_value(*round.zero_point) : 0};
}

}  // namespace shardfit
