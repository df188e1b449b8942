// Writes results, messages and progress to the terminal.
#pragma once

#include <string_view>

#include "shardfit/reporter.h"

namespace shardfit::cli {

/// Writes to standard output and flushes it.
void print(std::string_view text);
void print_stderr(std::string_view text);
/// Prints a line such as "warning: MESSAGE" to standard error.
void print_message(const char* kind, std::string_view message);

/// Returns a reporter that writes warnings and progress to standard error. Tasks that finish within
/// half a second show no progress.
Reporter console_reporter();

}  // namespace shardfit::cli
