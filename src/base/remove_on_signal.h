// Removes partly written files when a signal terminates the process.
#pragma once

#include <filesystem>
#include <list>
#include <mutex>

namespace shardfit {

/// Registers a file or folder as partly written for the lifetime of this object. A signal runs no
/// destructors, so the code that handles the signal calls `remove_all`.
class RemoveOnSignal {
 public:
  explicit RemoveOnSignal(std::filesystem::path path);
  RemoveOnSignal(const RemoveOnSignal&) = delete;
  RemoveOnSignal& operator=(const RemoveOnSignal&) = delete;
  ~RemoveOnSignal();

  /// Blocks `remove_all` while the returned lock is held. Use it around steps that must not be
  /// interrupted.
  static std::unique_lock<std::recursive_mutex> defer_removal();
  /// Removes all registered paths. The process must exit next, because other threads' calls to this
  /// class block forever afterwards.
  static void remove_all();

 private:
  std::list<std::filesystem::path>::iterator entry_;
};

}  // namespace shardfit
