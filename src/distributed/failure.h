// Carries an exception from the rank that threw it to the other ranks.
#pragma once

#include <exception>
#include <string>
#include <string_view>
#include <vector>

#include "shardfit/fault.h"

namespace shardfit {

struct Failure {
  enum class Kind { other, input, io, check };

  static Failure of(const std::exception_ptr& error, int rank);
  static Failure from_text(std::string_view text);
  std::string to_text() const;

  /// Throws an error of the same class as the original.
  [[noreturn]] void rethrow() const;

  Kind kind = Kind::other;
  std::string message;  ///< Includes the number of the rank that failed.
  std::vector<Fault> faults;
};

}  // namespace shardfit
