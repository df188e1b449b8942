#pragma once

#include <string_view>

#include "shardfit/reporter.h"

namespace shardfit::cli {

/// To standard output, at once.
void print(std::string_view text);
/// To standard error.
void say(std::string_view text);

/// Warnings and progress on standard error. Jobs that end within a moment show no progress.
Reporter console_reporter();

}  // namespace shardfit::cli
