// Guards the single files that commands write, such as `plan --html`.
#pragma once

#include "cli/invocation.h"

namespace shardfit::cli {

/// Refuses a path that exists, unless `overwrite` is set. It always refuses a path that is, or
/// would become, a file of the model or of its adapter.
void check_output_file(std::string_view flag, const std::string& path, bool overwrite,
                       const Arguments& arguments, const Invocation& invocation);

}  // namespace shardfit::cli
