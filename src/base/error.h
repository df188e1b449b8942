// Helpers that format and throw the errors of shardfit/error.h.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string>
#include <string_view>

#include "shardfit/error.h"

namespace shardfit {

/// Throws `E` with a formatted message.
template <typename E = InputError, typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw E(fmt::format(format, std::forward<Args>(args)...));
}

/// Returns `value` if it is in [lowest, highest]. Otherwise throws an InputError that gives `name`
/// and the limits.
int64_t check_in_range(std::string_view name, int64_t value, int64_t lowest, int64_t highest);

/// Prepares user input for an error message: quotes it, truncates it and escapes control
/// characters.
std::string quote(std::string_view text);

}  // namespace shardfit
