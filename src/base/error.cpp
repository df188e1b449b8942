#include "base/error.h"

#include "base/strings.h"

namespace shardfit {

int64_t check_in_range(std::string_view name, int64_t value, int64_t lowest, int64_t highest) {
  if (value >= lowest && value <= highest) return value;
  fail("{} is {}, outside the limits of {} to {}", name, value, lowest, highest);
}

std::string quote(std::string_view text) {
  constexpr size_t kLongest = 200;
  return "'" + excerpt(text, kLongest) + "'";
}

}  // namespace shardfit
