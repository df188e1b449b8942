// Finds stop strings in text that is generated piece by piece.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace shardfit {

/// Cuts streamed text at the first stop string. Text that might begin a stop string is held back.
class StopStrings {
 public:
  explicit StopStrings(std::span<const std::string> stops) : stops_(stops) {}

  /// Adds text, and returns the part that is certain to come before any stop string.
  std::string push(std::string_view text);
  /// Returns the text that was held back. Call this when no more text will come.
  std::string finish();
  bool stopped() const { return stopped_; }

 private:
  std::span<const std::string> stops_;
  std::string held_;
  bool stopped_ = false;
};

}  // namespace shardfit
