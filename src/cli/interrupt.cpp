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

struct Interruption {
  std::mutex mutex;
  std::function<void()> ask_to_stop;
  std::atomic<int> put_off = 0;
};

// The state is never destroyed, because the signal thread outlives `main`.
Interruption& interruption() {
  static auto* const kState = new Interruption();
  return *kState;
}

void end_by(int signal) {
  RemoveOnSignal::remove_all();
  if (signal == SIGINT && ::isatty(STDERR_FILENO) != 0) std::fputs("\n", stderr);
  sigset_t only;
  ::sigemptyset(&only);
  ::sigaddset(&only, signal);
  ::pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
  std::raise(signal);
}

bool put_off(int signal) {
  Interruption& state = interruption();
  const std::lock_guard lock(state.mutex);
  if (!state.ask_to_stop) return false;
  state.put_off = signal;
  state.ask_to_stop();
  return true;
}

void await_signals(sigset_t signals) {
  int signal = 0;
  ::sigwait(&signals, &signal);
  if (put_off(signal)) {
    // One request may come as several signals. Ctrl-C in Python is followed by SIGTERM, and
    // `timeout` signals both its child and the child's group.
    const auto echoes_end = std::chrono::steady_clock::now() + std::chrono::milliseconds(50);
    for (std::set<int> seen = {signal}; ::sigwait(&signals, &signal) == 0;) {
      if (!seen.insert(signal).second && std::chrono::steady_clock::now() >= echoes_end) break;
    }
  }
  end_by(signal);
}

}  // namespace

// Unlike a signal handler, a dedicated thread may call any function. It is also never busy in a
// compute kernel or a read.
void tidy_up_on_signals() {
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
  const std::lock_guard lock(interruption().mutex);
  outer_ = std::exchange(interruption().ask_to_stop, std::move(ask_to_stop));
}

GracefulStop::~GracefulStop() {
  const std::lock_guard lock(interruption().mutex);
  interruption().ask_to_stop = std::move(outer_);
}

void end_if_signalled() {
  if (const int signal = interruption().put_off; signal != 0) end_by(signal);
}

}  // namespace shardfit::cli
