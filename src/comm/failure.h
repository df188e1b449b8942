#pragma once

#include <exception>
#include <string>
#include <string_view>
#include <vector>

#include "shardfit/fault.h"

namespace shardfit {

/// One rank's error, in a form that can reach the others.
struct Failure {
  enum class Kind { other, input, io, check };

  static Failure of(const std::exception_ptr& error, int rank);
  static Failure from_text(std::string_view text);
  std::string to_text() const;

  /// Throws an error of the class that the rank had.
  [[noreturn]] void rethrow() const;

  Kind kind = Kind::other;
  std::string message;  ///< It names the rank.
  std::vector<Fault> faults;
};

}  // namespace shardfit
