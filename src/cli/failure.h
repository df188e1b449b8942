// Maps exceptions to exit statuses and messages.
#pragma once

#include <exception>
#include <optional>
#include <string>

#include "base/json.h"

namespace shardfit::cli {

enum Status { done = 0, failed = 1, bad_input = 2, does_not_fit = 3, failed_check = 4 };

/// An exception in the form that is shown to the user.
struct Failure {
  Status status = failed;
  std::string message;
  std::optional<Json> result;  ///< The object that `--json` prints for this failure, if any.
};

Failure failure_of(const std::exception_ptr& thrown);

}  // namespace shardfit::cli
