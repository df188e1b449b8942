#pragma once

#include <exception>
#include <functional>
#include <memory>

#include "shardfit/model_files.h"

namespace shardfit {

/// The processes that `mpirun` or `srun` has started together. While a `Job` of several lasts, they
/// are the ranks of what rank 0 plans and loads, one model at a time. Rank 0 uses the library as
/// any program does; the others call `follow`. Without a launcher, this is a job of one process.
class Job {
 public:
  /// `last_words` is called on another thread when the job has failed, but this process is stuck
  /// elsewhere, say on a terminal. It must end the process. By default that is aborted.
  explicit Job(std::function<void(const std::exception_ptr&)> last_words = {});
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  /// Calls `end`, with status 1 if an exception is on its way.
  ~Job();

  int rank() const;
  int size() const;

  /// For every rank but 0: does its part until the job ends. Of the options, the devices, budgets
  /// and threads are this rank's own, and the rest must be rank 0's. So must the plan, if there is
  /// one. Errors go to rank 0.
  void follow(const ModelFiles& files, const PlacementOptions& options = {},
              const std::optional<Plan>& plan = std::nullopt);
  /// Has rank 0 throw an error that this rank met outside `follow`.
  void report(const std::exception_ptr& error);

  /// Rank 0 ends the job with an exit status. The others wait for that, and return it. Either
  /// throws if the job has failed in a way that nobody has heard of yet.
  int end(int status = 0);

  class State;

 private:
  std::shared_ptr<State> state_;
};

}  // namespace shardfit
