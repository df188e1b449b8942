// Implements shardfit/size.h, which parses and formats byte sizes.
#include "shardfit/size.h"

#include <array>
#include <charconv>
#include <cmath>
#include <optional>

#include "base/error.h"
#include "base/strings.h"

namespace shardfit {
namespace {

std::optional<double> unit_bytes(std::string_view unit) {
  if (unit.empty() || unit == "b") return 1;
  const size_t prefix = std::string_view("kmgt").find(unit.front());
  const std::string_view rest = unit.substr(1);
  if (prefix == std::string_view::npos) return std::nullopt;
  if (rest == "b") return std::pow(1000.0, prefix + 1);
  if (rest.empty() || rest == "ib") return std::pow(1024.0, prefix + 1);
  return std::nullopt;
}

}  // namespace

uint64_t parse_size(std::string_view text) {
  constexpr double kLargest = 0x1p53;  // Every size up to here is exact as a double.
  const std::string lower = ascii_lower(trim(text));
  const char* end = lower.data() + lower.size();
  double count = 0;
  const auto parsed = std::from_chars(lower.data(), end, count);
  const std::optional<double> unit = unit_bytes(trim({parsed.ptr, end}));
  const bool part_of_a_byte = unit == 1 && std::trunc(count) != count;
  if (parsed.ec != std::errc() || !unit || !(count >= 0) || part_of_a_byte) {
    fail("{} is not a size: write bytes, or a number with a unit such as MiB, GiB or GB",
         quote(text));
  }
  if (count * *unit > kLargest) fail("the size {} is above the limit of 8192 TiB", quote(text));
  // The product is rounded, because 8.2 * 1e9 falls just short of 8,200,000,000.
  return static_cast<uint64_t>(std::llround(count * *unit));
}

std::string format_size(uint64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB"};
  double count = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  constexpr double kPrintsAs1024 = 1023.95;
  for (; count >= kPrintsAs1024 && unit + 1 < kUnits.size(); ++unit) count /= 1024;
  return fmt::format("{:.1f} {}", count, kUnits[unit]);
}

}  // namespace shardfit
