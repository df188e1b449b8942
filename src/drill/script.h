#pragma once

#include <atomic>
#include <span>
#include <string_view>
#include <vector>

#include "plan/devices.h"

namespace shardfit::drill {

constexpr const char* kVariable = "SHARDFIT_FAULT";

/// One fault to stage.
struct Act {
  enum class Kind { zeros, nan, bitflip, stale, miscompute, lost };

  bool is_of_link() const { return kind < Kind::miscompute; }

  Kind kind = Kind::zeros;
  DeviceName device;  ///< Of a link, the one that receives.
  DeviceName from;
  int64_t after_tokens = 0;
};

/// Acts are separated by semicolons. An InputError says what is wrong with one.
std::vector<Act> read_script(std::string_view text);

/// An act, and the count of tokens that it waits for.
struct Cue {
  bool has_come() const { return *tokens >= act.after_tokens; }

  Act act;
  const std::atomic<int64_t>* tokens = nullptr;
};

/// Does to each payload of one link what its fault would.
class Spoiler {
 public:
  explicit Spoiler(const Cue& cue) : cue_(cue) {}

  void pass(std::span<std::byte> payload);

 private:
  Cue cue_;
  std::vector<std::byte> previous_;
};

}  // namespace shardfit::drill
