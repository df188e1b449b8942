// Detects dead or unreachable MPI ranks, and spreads a failure to the whole job.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "distributed/failure.h"
#include "distributed/mpi/abi.h"

namespace shardfit::mpi {

/// Called when the job has failed and the main thread is stuck. It must end the process.
using FatalHandler = std::function<void(const Failure&)>;

/// Initializes and finalizes MPI. In between, a background thread exchanges heartbeats between rank
/// 0 and every other rank. So a busy rank never times out, but a dead or unreachable rank is soon
/// reported.
class Heartbeat {
 public:
  Heartbeat(Library& library, FatalHandler on_fatal);
  Heartbeat(const Heartbeat&) = delete;
  Heartbeat& operator=(const Heartbeat&) = delete;
  ~Heartbeat() { stop(); }

  int rank() const { return rank_; }
  int size() const { return size_; }

  /// Calls the MPI library under the lock that the heartbeat thread also takes.
  template <typename Call>
  void call(const Call& function) {
    const std::lock_guard lock(mutex_);
    if (const char* error_message = function(library_)) record_mpi_error(error_message);
  }

  void raise(const Failure& failure);
  /// Throws the first failure, if any. On ranks other than 0, this also throws once the job has
  /// ended.
  void check() const;
  /// On rank 0, ends the job with `status`. Other ranks wait for that, and return rank 0's status.
  int end(int status);

 private:
  enum class Phase { starting, running, ending, ended };
  struct Signal {
    enum class Kind { alive, failed, ended };
    Kind kind = Kind::alive;
    int value = 0;  ///< The exit status for `ended`, and otherwise the sender's rank.
    char text[16 << 10] = {};
  };

  // The caller of these functions must hold the lock.
  void tick();
  void listen();
  void send_signal(const Signal& signal, size_t text_bytes = 0);
  void announce_end(int status);
  void record_failure(const Failure& failure);
  void record_mpi_error(const char* error_message);
  void record_timeout(int from);

  void enter(Phase phase);
  void stop();

  Library& library_;
  FatalHandler on_fatal_;
  int64_t timeout_ticks_;  // Ticks do not advance while the whole job is suspended.
  int rank_ = 0;
  int size_ = 1;

  std::mutex mutex_;
  std::condition_variable changed_;
  Phase phase_ = Phase::starting;
  int64_t ticks_ = 0;                     // Since the current phase began.
  std::vector<int64_t> last_heard_tick_;  // For each rank.
  Signal alive_;
  Signal final_signal_;  // The single `failed` or `ended` signal that this rank sends.
  Signal incoming_;
  Request listening_;
  std::optional<int> status_;
  bool has_lost_leader_ = false;
  Failure failure_;
  int64_t failed_at_ = 0;
  std::atomic<bool> has_failed_ = false;
  std::thread thread_;
};

}  // namespace shardfit::mpi
