// Hardware faults, the recoveries from them, and the options that control fault checking.
#pragma once

#include <string>

namespace shardfit {

/// A faulty device, or a faulty link between two devices.
struct Fault {
  enum class Kind {
    bad_link,    ///< Copies report success but deliver wrong data.
    miscompute,  ///< The device computes wrong results.
    lost,        ///< Calls on the device fail.
  };

  Kind kind = Kind::lost;
  std::string device;  ///< Empty for a bad link, which sets `from` and `to` instead.
  std::string from;
  std::string to;

  bool operator==(const Fault&) const = default;
};

/// A fault, and the action that allowed the run to continue.
struct Recovery {
  enum class Action {
    stage_through_host,  ///< Later copies over the link go through host memory.
    replan,              ///< The model is placed again without the faulty device.
    /// The fault could not be reproduced, so the model is reloaded with the same placement.
    reload,
  };

  Fault fault;
  Action action = Action::replan;

  bool operator==(const Recovery&) const = default;
};

/// Each member corresponds to the command-line flag of the same name.
struct CheckOptions {
  bool strict = false;  ///< Throws FaultError on a fault instead of recovering.
  bool checks = true;   ///< Tests devices and links at load time, and checks them for every token.
};

}  // namespace shardfit
