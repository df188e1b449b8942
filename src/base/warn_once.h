#pragma once

#include <memory>
#include <set>
#include <string>
#include <utility>

#include "shardfit/reporter.h"

namespace shardfit {

/// A reporter that passes each warning on only once. Its copies share what they have seen.
inline Reporter warning_once(Reporter reporter) {
  reporter.warn = [warn = std::move(reporter.warn),
                   given = std::make_shared<std::set<std::string>>()](std::string_view text) {
    if (given->emplace(text).second) warn(text);
  };
  return reporter;
}

}  // namespace shardfit
