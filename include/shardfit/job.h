// Runs shardfit across several processes that an MPI launcher has started.
#pragma once

#include <exception>
#include <functional>
#include <memory>

#include "shardfit/model_files.h"

namespace shardfit {

/// The processes that `mpirun` or `srun` started together. While a multi-process `Job` exists, each
/// process is one rank. Rank 0 plans and loads one model at a time. All ranks run that model
/// together. Rank 0 uses the library as usual, and the other ranks call `follow`. Without a
/// launcher, the job has one process.
class Job {
 public:
  /// `last_words` is called on another thread if the job fails while this process is blocked
  /// elsewhere, such as on terminal input. The callback must terminate the process. By default the
  /// process is aborted.
  explicit Job(std::function<void(const std::exception_ptr&)> last_words = {});
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  /// Calls `end`, with status 1 if an exception is propagating.
  ~Job();

  int rank() const;
  int size() const;

  /// Runs this rank's part of the model until the job ends. Every rank except 0 calls this. The
  /// devices, memory budgets and threads in `options` apply only to this rank. The other options
  /// must match rank 0's. If `plan` is given, it must match too. Errors are sent to rank 0.
  void follow(const ModelFiles& files, const PlacementOptions& options = {},
              const std::optional<Plan>& plan = std::nullopt);
  /// Sends an error that occurred outside `follow` to rank 0, which throws it.
  void report(const std::exception_ptr& error);

  /// On rank 0, ends the job with exit status `status`. On other ranks, waits for that status and
  /// returns it. Throws on any rank if the job has a failure that has not been reported yet.
  int end(int status = 0);

  class State;

 private:
  std::shared_ptr<State> state_;
};

}  // namespace shardfit
