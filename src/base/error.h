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

/// Returns `value`, or throws an InputError that names it and its limits.
int64_t within(std::string_view name, int64_t value, int64_t lowest, int64_t highest);

/// Users' text for a message: in quotes, cut short, and with nothing that a terminal would obey.
std::string quote(std::string_view text);

}  // namespace shardfit
