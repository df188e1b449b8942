#pragma once

#include <span>
#include <string>
#include <string_view>

namespace shardfit {

/// Cuts streamed text at the first stop string, holding back whatever might be the start of one.
class StopStrings {
 public:
  explicit StopStrings(std::span<const std::string> stops) : stops_(stops) {}

  /// The text that is now known to come before any stop.
  std::string push(std::string_view text);
  /// What was held back, now that no more text will come.
  std::string finish();
  bool stopped() const { return stopped_; }

 private:
  std::span<const std::string> stops_;
  std::string held_;
  bool stopped_ = false;
};

}  // namespace shardfit
