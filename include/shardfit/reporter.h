// Callbacks for warnings, progress and cancellation.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace shardfit {

/// The progress of a long-running task.
struct Progress {
  enum class Unit { bytes, tokens };

  std::string_view task;
  uint64_t done = 0;
  uint64_t total = 0;  ///< 0 while the total is unknown. The last report has `done == total`.
  Unit unit = Unit::bytes;
};

/// Receives the library's warnings and progress, since the library never prints. Callbacks run only
/// on the caller's thread. An exception from `progress` or `poll` cancels the operation.
struct Reporter {
  std::function<void(std::string_view)> warn = [](std::string_view) {};
  std::function<void(const Progress&)> progress = [](const Progress&) {};
  /// Called between forward passes during generation and scoring.
  std::function<void()> poll = [] {};
};

}  // namespace shardfit
