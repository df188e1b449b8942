// Keeps single-file outputs, such as `plan --html`, from overwriting files by accident.
#pragma once

#include "cli/invocation.h"

namespace shardfit::cli {

/// Throws InputError if `path` exists and `overwrite` is not set. Always throws if `path` is, or
/// would become, a file of the model, its adapter or its teacher.
void check_output_file(std::string_view flag, const std::string& path, bool overwrite,
                       const Arguments& arguments, const Invocation& invocation);

}  // namespace shardfit::cli
