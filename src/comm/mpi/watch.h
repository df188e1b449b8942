// Detects dead or unreachable MPI ranks, and spreads a failure to the whole job.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "comm/failure.h"
#include "comm/mpi/seam.h"

namespace shardfit::mpi {

/// Is called when the job has failed and the main thread is stuck. It must end the process.
using LastWords = std::function<void(const Failure&)>;

/// Initializes and finalizes MPI. In between, a background thread exchanges heartbeats between rank
/// 0 and every other rank. A rank may therefore be busy for an hour, while a rank that is dead or
/// unreachable is soon reported.
class Watch {
 public:
  Watch(Library& library, LastWords last_words);
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch();

  int rank() const { return rank_; }
  int size() const { return size_; }

  /// Calls the MPI library under the lock that the heartbeat thread also takes.
  template <typename Call>
  void call(const Call& function) {
    const std::lock_guard lock(mutex_);
    if (const char* trouble = function(library_)) note_trouble(trouble);
  }

  void raise(const Failure& failure);
  /// Throws the first failure, if any. On ranks other than 0, the end of the job counts as one.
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
  void tell(const Signal& signal, size_t text_bytes = 0);
  void announce_end(int status);
  void note(const Failure& failure);
  void note_trouble(const char* trouble);
  void note_silence(int from);

  void enter(Phase phase);
  void stop();

  Library& library_;
  LastWords last_words_;
  int64_t patience_;  // Ticks do not advance while the whole job is suspended.
  int rank_ = 0;
  int size_ = 1;

  std::mutex mutex_;
  std::condition_variable changed_;
  Phase phase_ = Phase::starting;
  int64_t ticks_ = 0;              // Since the current phase began.
  std::vector<int64_t> heard_at_;  // For each rank.
  Signal alive_;
  Signal last_;  // The single `failed` or `ended` signal that this rank sends.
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
