#include "cli/interrupt.h"

#include <pthread.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <thread>

#include "base/strings.h"
#include "base/unfinished.h"

namespace shardfit::cli {

// A thread of its own may do what a handler may not, and is never busy in a kernel or a read.
void tidy_up_on_signals() {
  sigset_t signals;
  ::sigemptyset(&signals);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction inherited {};
    ::sigaction(signal, nullptr, &inherited);
    if (inherited.sa_handler != SIG_IGN) ::sigaddset(&signals, signal);  // As nohup has it.
  }
  ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  if (environment("SHARDFIT_END_WITH_PARENT")) ::prctl(PR_SET_PDEATHSIG, SIGTERM);
  std::thread([signals] {
    int signal = 0;
    ::sigwait(&signals, &signal);
    Unfinished::remove_all();
    if (signal == SIGINT && ::isatty(STDERR_FILENO) != 0) std::fputs("\n", stderr);
    ::pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);
    std::raise(signal);
  }).detach();
}

}  // namespace shardfit::cli
