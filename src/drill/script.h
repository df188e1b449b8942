// Parses the fault script in `SHARDFIT_FAULT`, and applies link faults to payloads.
#pragma once

#include <atomic>
#include <span>
#include <string_view>
#include <vector>

#include "plan/devices.h"

namespace shardfit::drill {

constexpr const char* kVariable = "SHARDFIT_FAULT";

/// One fault to inject.
struct Act {
  enum class Kind { zeros, nan, bitflip, stale, miscompute, lost };

  bool is_of_link() const { return kind < Kind::miscompute; }

  Kind kind = Kind::zeros;
  DeviceName device;  ///< For a link fault, the receiving device.
  DeviceName from;
  int64_t after_tokens = 0;
};

/// Parses faults that are separated by semicolons. Throws an InputError if one is malformed.
std::vector<Act> read_script(std::string_view text);

/// A fault and the token counter that it watches. The fault fires once `after_tokens` is reached.
struct Cue {
  bool has_come() const { return *tokens >= act.after_tokens; }

  Act act;
  const std::atomic<int64_t>* tokens = nullptr;
};

/// Applies a link fault to each payload that crosses the link.
class Spoiler {
 public:
  explicit Spoiler(const Cue& cue) : cue_(cue) {}

  void pass(std::span<std::byte> payload);

 private:
  Cue cue_;
  std::vector<std::byte> previous_;
};

}  // namespace shardfit::drill
