#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace shardfit {

/// How far a long job has come.
struct Progress {
  enum class Unit { bytes, tokens };

  std::string_view task;
  uint64_t done = 0;
  uint64_t total = 0;  ///< 0 while it is unknown. The last report has `done == total`.
  Unit unit = Unit::bytes;
};

/// Where the library sends what is not a result. It never prints, and it calls these only on the
/// caller's thread. Throwing from `progress` or `poll` cancels the job.
struct Reporter {
  std::function<void(std::string_view)> warn = [](std::string_view) {};
  std::function<void(const Progress&)> progress = [](const Progress&) {};
  /// Between the forward calls of generation and scoring.
  std::function<void()> poll = [] {};
};

}  // namespace shardfit
