#pragma once

#include <stdexcept>

namespace shardfit {

/// The base of all that shardfit throws. A message names the cause, the rule and the cure.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Bad usage or bad input: a flag, a file's contents, a limit.
class InputError : public Error {
 public:
  using Error::Error;
};

/// The system let us down: a full disk, a failed read, a network that does not answer.
class IoError : public Error {
 public:
  using Error::Error;
};

/// A device fault or a failed check, such as logits that are not finite.
class CheckError : public Error {
 public:
  using Error::Error;
};

}  // namespace shardfit
