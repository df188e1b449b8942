// Parses the fault script in `SHARDFIT_FAULT`, and corrupts the data that is copied between
// devices.
#pragma once

#include <atomic>
#include <span>
#include <string_view>
#include <vector>

#include "plan/devices.h"

namespace shardfit::fault_injection {

constexpr const char* kFaultVariable = "SHARDFIT_FAULT";

struct FaultSpec {
  enum class Kind { zeros, nan, bitflip, stale, miscompute, lost };

  bool is_link_fault() const { return kind < Kind::miscompute; }

  Kind kind = Kind::zeros;
  DeviceName device;  ///< For a link fault, the receiving device.
  DeviceName from;
  int64_t after_tokens = 0;
};

/// Parses faults that are separated by semicolons. Throws an InputError if one is malformed.
std::vector<FaultSpec> parse_script(std::string_view text);

/// A fault that starts once the run has generated or scored `after_tokens` tokens.
struct Trigger {
  bool has_fired() const { return *tokens >= fault.after_tokens; }

  FaultSpec fault;
  const std::atomic<int64_t>* tokens = nullptr;
};

/// Simulates a faulty link between two devices, by corrupting each payload that crosses it.
class Corruptor {
 public:
  explicit Corruptor(const Trigger& trigger) : trigger_(trigger) {}

  void apply(std::span<std::byte> payload);

 private:
  Trigger trigger_;
  std::vector<std::byte> previous_;
};

}  // namespace shardfit::fault_injection
