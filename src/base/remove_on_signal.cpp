#include "base/remove_on_signal.h"

namespace shardfit {
namespace {

struct Registry {
  std::recursive_mutex mutex;
  std::list<std::filesystem::path> paths;
};

// The registry is never destroyed, because a signal may arrive while the process exits.
Registry& registry() {
  static auto& all = *new Registry;
  return all;
}

}  // namespace

RemoveOnSignal::RemoveOnSignal(std::filesystem::path path) {
  const auto lock = defer_removal();
  entry_ = registry().paths.insert(registry().paths.end(), std::move(path));
}

RemoveOnSignal::~RemoveOnSignal() {
  const auto lock = defer_removal();
  registry().paths.erase(entry_);
}

std::unique_lock<std::recursive_mutex> RemoveOnSignal::defer_removal() {
  return std::unique_lock(registry().mutex);
}

void RemoveOnSignal::remove_all() {
  registry().mutex.lock();
  for (const std::filesystem::path& path : registry().paths) {
    std::error_code error;
    int attempts = 100;
    // The writing thread is still running, and may add a file to a folder that was just emptied.
    do {
      std::filesystem::remove_all(path, error);
    } while (error == std::errc::directory_not_empty && --attempts > 0);
  }
}

}  // namespace shardfit
