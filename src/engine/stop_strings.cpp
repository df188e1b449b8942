#include "engine/stop_strings.h"

#include <algorithm>
#include <utility>

namespace shardfit {

std::string StopStrings::push(std::string_view text) {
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

std::string StopStrings::finish() {
  return std::exchange(held_, "");
}

}  // namespace shardfit
