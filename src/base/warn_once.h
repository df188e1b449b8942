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
inline Reporter deduplicate_warnings(Reporter reporter) {
  reporter.warn = [warn = std::move(reporter.warn),
                   seen = std::make_shared<std::set<std::string>>()](std::string_view text) {
    if (seen->emplace(text).second) warn(text);
  };
  return reporter;
}

}  // namespace shardfit
