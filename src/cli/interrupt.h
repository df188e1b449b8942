// Handles SIGINT, SIGTERM and SIGHUP: removes partial output, or lets a command stop gracefully.
#pragma once

#include <functional>

namespace shardfit::cli {

/// Makes SIGINT, SIGTERM and SIGHUP remove partly written files before they terminate the process.
/// If SHARDFIT_END_WITH_PARENT is set, the parent's exit counts as SIGTERM. The Python package sets
/// that variable. Call this before starting any other thread.
void start_signal_thread();

/// While this object exists, the first signal only calls `ask_to_stop`. A repeated signal
/// terminates the process as usual. `ask_to_stop` runs on the signal thread and must not block.
class GracefulStop {
 public:
  explicit GracefulStop(std::function<void()> ask_to_stop);
  GracefulStop(const GracefulStop&) = delete;
  GracefulStop& operator=(const GracefulStop&) = delete;
  ~GracefulStop();

 private:
  std::function<void()> outer_;
};

/// If a `GracefulStop` has deferred a signal, terminates the process with that signal.
void end_if_signalled();

}  // namespace shardfit::cli
