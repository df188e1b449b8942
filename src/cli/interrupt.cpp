#include "cli/interrupt.h"

#include <pthread.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

#include "base/remove_on_signal.h"
#include "base/strings.h"

namespace shardfit::cli {
namespace {

struct SignalState {
  std::mutex mutex;
  std::function<void()> ask_to_stop;
  std::atomic<int> deferred_signal = 0;
};

// The state is never destroyed, because the signal thread outlives `main`.
SignalState& signal_state() {
  static auto* const kState = new SignalState();
  return *kState;
}

void terminate_with_signal(int signal) {
  RemoveOnSignal::remove_all();
  if (signal == SIGINT && ::isatty(STDERR_FILENO) != 0) std::fputs("\n", stderr);
  sigset_t only;
  ::sigemptyset(&only);
  ::sigaddset(&only, signal);
  ::pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
  std::raise(signal);
}

bool defer_signal(int signal) {
  SignalState& state = signal_state();
  const std::lock_guard lock(state.mutex);
  if (!state.ask_to_stop) return false;
  state.deferred_signal = signal;
  state.ask_to_stop();
  return true;
}

void await_signals(sigset_t signals) {
  int signal = 0;
  ::sigwait(&signals, &signal);
  if (defer_signal(signal)) {
    // One request may come as several signals. Ctrl-C in Python is followed by SIGTERM, and
    // `timeout` signals both its child and the child's group.
    const auto duplicates_end = std::chrono::steady_clock::now() + std::chrono::milliseconds(50);
    for (std::set<int> seen = {signal}; ::sigwait(&signals, &signal) == 0;) {
      if (!seen.insert(signal).second && std::chrono::steady_clock::now() >= duplicates_end) break;
    }
  }
  terminate_with_signal(signal);
}

}  // namespace

// Unlike a signal handler, a dedicated thread may call any function. It is also never busy in a
// compute kernel or a read.
void start_signal_thread() {
  sigset_t signals;
  ::sigemptyset(&signals);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction inherited {};
    ::sigaction(signal, nullptr, &inherited);
    if (inherited.sa_handler != SIG_IGN) ::sigaddset(&signals, signal);  // Respects nohup.
  }
  ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  if (environment("SHARDFIT_END_WITH_PARENT")) ::prctl(PR_SET_PDEATHSIG, SIGTERM);
  std::thread(await_signals, signals).detach();
}

GracefulStop::GracefulStop(std::function<void()> ask_to_stop) {
  const std::lock_guard lock(signal_state().mutex);
  outer_ = std::exchange(signal_state().ask_to_stop, std::move(ask_to_stop));
}

GracefulStop::~GracefulStop() {
  const std::lock_guard lock(signal_state().mutex);
  signal_state().ask_to_stop = std::move(outer_);
}

void end_if_signalled() {
  if (const int signal = signal_state().deferred_signal; signal != 0) terminate_with_signal(signal);
}

}  // namespace shardfit::cli
