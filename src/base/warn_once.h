// Suppresses repeated warnings.
#pragma once

#include <memory>
#include <set>
#include <string>
#include <utility>

#include "shardfit/reporter.h"

namespace shardfit {

/// Wraps `reporter` so that each distinct warning is reported once. Copies of the result share the
/// set of warnings seen.
inline Reporter warning_once(Reporter reporter) {
  reporter.warn = [warn = std::move(reporter.warn),
                   given = std::make_shared<std::set<std::string>>()](std::string_view text) {
    if (given->emplace(text).second) warn(text);
  };
  return reporter;
}

}  // namespace shardfit
