#pragma once

#include <functional>

namespace shardfit::cli {

/// From now on Ctrl-C, SIGTERM and SIGHUP first remove what is half written, and then end the
/// process as they would have. The Python package has its own end count as one, by
/// SHARDFIT_END_WITH_PARENT. It must be called before any thread is started.
void tidy_up_on_signals();

/// While this lives, the first of those signals only calls `ask_to_stop`. A signal that comes
/// a second time ends the process as usual. The call is on another thread, and must not wait.
class GracefulStop {
 public:
  explicit GracefulStop(std::function<void()> ask_to_stop);
  GracefulStop(const GracefulStop&) = delete;
  GracefulStop& operator=(const GracefulStop&) = delete;
  ~GracefulStop();

 private:
  std::function<void()> outer_;
};

/// If a `GracefulStop` has put off a signal, this ends the process as that signal would have.
void end_if_signalled();

}  // namespace shardfit::cli
