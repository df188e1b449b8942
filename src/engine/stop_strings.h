// Finds stop strings in text that is generated piece by piece.
#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace shardfit {

/// Cuts streamed text at the first stop string. Text that might begin a stop string is held back.
class StopStrings {
 public:
  explicit StopStrings(std::span<const std::string> stops) : stops_(stops) {}

  /// Adds text, and returns the part that is certain to come before any stop string.
  std::string push(std::string_view text) {
    if (stopped_) return "";
    held_ += text;
    size_t first_stop = std::string::npos;
    for (const std::string& stop : stops_) first_stop = std::min(first_stop, held_.find(stop));
    if (first_stop != std::string::npos) {
      stopped_ = true;
      held_.resize(first_stop);
      return finish();
    }

    const auto may_start_a_stop = [&](size_t at) {
      const std::string_view tail = std::string_view(held_).substr(at);
      return std::ranges::any_of(stops_,
                                 [&](const std::string& stop) { return stop.starts_with(tail); });
    };
    size_t safe = 0;
    while (safe < held_.size() && !may_start_a_stop(safe)) ++safe;
    std::string released = held_.substr(0, safe);
    held_.erase(0, safe);
    return released;
  }
  /// Returns the text that was held back. Call this when no more text will come.
  std::string finish() { return std::exchange(held_, ""); }
  bool stopped() const { return stopped_; }

 private:
  std::span<const std::string> stops_;
  std::string held_;
  bool stopped_ = false;
};

}  // namespace shardfit
