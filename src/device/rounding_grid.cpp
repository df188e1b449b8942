#include "device/rounding_grid.h"

#include <algorithm>
#include <cmath>
#include <limits>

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

float next_power_of_two(float value) {
  int exponent = 0;
  return std::frexp(value, &exponent) == 0.5F ? value : std::ldexp(1.0F, exponent);
}

}  // namespace

float nearest_code(InputRounding::Codes codes, float value) {
  if (codes == InputRounding::Codes::int8) return std::nearbyint(value);
  if (!std::isnormal(value)) return 0;
  const int step = std::max(std::ilogb(value), -6) - 3;
  return std::ldexp(std::nearbyint(std::ldexp(value, -step)), step);
}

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

Grid grid_of(const op::Round& round, float least, float most) {
  const InputRounding& rounding = round.rounding;
  Grid grid = rounding.codes == InputRounding::Codes::int8 ? Grid{-128, 127} : Grid{-448, 448};
  if (round.scale) {
    grid.scale = only_value(*round.scale);
    grid.zero = round.zero_point ? only_value(*round.zero_point) : 0;
    return grid;
  }
  least = std::min(least, 0.0F);
  most = std::max(most, 0.0F);
  const float codes = grid.highest - grid.lowest;
  grid.scale = rounding.symmetric ? std::max(-least, most) / (codes / 2) : (most - least) / codes;
  if (grid.scale == 0) grid.scale = std::numeric_limits<float>::epsilon();
  if (rounding.power_of_two) grid.scale = next_power_of_two(grid.scale);
  if (!rounding.symmetric) {
    grid.zero =
        nearest_code(rounding.codes, std::min(grid.lowest - least / grid.scale, grid.highest));
  }
  return grid;
}

}  // namespace shardfit
