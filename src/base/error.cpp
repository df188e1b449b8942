#include "base/error.h"

#include "base/strings.h"

namespace shardfit {

std::string quote(std::string_view text) {
  constexpr size_t kLongest = 200;
  return "'" + excerpt(text, kLongest) + "'";
}

}  // namespace shardfit
