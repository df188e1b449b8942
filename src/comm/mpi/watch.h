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

/// Gets the failure of a job whose main thread is stuck elsewhere. It must end the process.
using LastWords = std::function<void(const Failure&)>;

/// Starts and ends MPI, and in between trades signs of life with rank 0 on a thread of its own. So
/// a rank that is busy for an hour is left alone, and one that is dead or cut off is soon named.
class Watch {
 public:
  Watch(Library& library, LastWords last_words);
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch();

  int rank() const { return rank_; }
  int size() const { return size_; }

  /// Makes a call of the library, in turn with the watch's own.
  template <typename Call>
  void call(const Call& function) {
    const std::lock_guard lock(mutex_);
    if (const char* trouble = function(library_)) note_trouble(trouble);
  }

  void raise(const Failure& failure);
  /// Throws the first failure. On the other ranks, the end of the job is one too.
  void check() const;
  /// Rank 0 ends the job with a status. The others wait for that, and return it.
  int end(int status);

 private:
  enum class Phase { starting, running, ending, ended };
  struct Signal {
    enum class Kind { alive, failed, ended };
    Kind kind = Kind::alive;
    int value = 0;  ///< The status at the end, and else the sender.
    char text[16 << 10] = {};
  };

  // All of these need the lock.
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
  int64_t patience_;  // In ticks, which stand still while the whole job is suspended.
  int rank_ = 0;
  int size_ = 1;

  std::mutex mutex_;
  std::condition_variable changed_;
  Phase phase_ = Phase::starting;
  int64_t ticks_ = 0;              // Of this phase.
  std::vector<int64_t> heard_at_;  // For each rank.
  Signal alive_;
  Signal last_;  // The one failure or end that this rank sends.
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
