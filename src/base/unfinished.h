#pragma once

#include <filesystem>
#include <list>
#include <mutex>

namespace shardfit {

/// Marks a file or folder as half written for as long as this lasts. A signal runs no destructors,
/// so whoever ends the process for one asks for all such paths to be removed.
class Unfinished {
 public:
  explicit Unfinished(std::filesystem::path path);
  Unfinished(const Unfinished&) = delete;
  Unfinished& operator=(const Unfinished&) = delete;
  ~Unfinished();

  /// Nothing is removed while the result is held, for steps that must not be cut in two.
  static std::unique_lock<std::recursive_mutex> hold_off();
  /// The process must end next: every other call here blocks from now on.
  static void remove_all();

 private:
  std::list<std::filesystem::path>::iterator entry_;
};

}  // namespace shardfit
