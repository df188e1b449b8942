#pragma once

#include <string>

namespace shardfit {

/// A device, or the link between two, that cannot be trusted.
struct Fault {
  enum class Kind {
    bad_link,    ///< Copies report success, and deliver other data.
    miscompute,  ///< The device gives wrong answers.
    lost,        ///< Calls on the device fail.
  };

  Kind kind = Kind::lost;
  std::string device;  ///< Empty for a link, which has the next two.
  std::string from;
  std::string to;

  bool operator==(const Fault&) const = default;
};

/// A fault, and what was done to go on.
struct Recovery {
  enum class Action {
    stage_through_host,  ///< The link's copies take that way from now on.
    replan,              ///< The model is placed again, without the device.
    reload,              ///< The fault could not be repeated, so the placement stays.
  };

  Fault fault;
  Action action = Action::replan;

  bool operator==(const Recovery&) const = default;
};

/// Each member is the command-line flag of the same name.
struct CheckOptions {
  bool strict = false;  ///< A fault is a FaultError, and nothing is done to recover.
  bool checks = true;   ///< Test devices and links at load, and guard every token.
};

}  // namespace shardfit
