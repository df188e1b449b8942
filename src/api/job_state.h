#pragma once

#include <memory>
#include <optional>

#include "api/files_state.h"
#include "comm/mpi/processes.h"
#include "comm/threads.h"
#include "plan/seats.h"
#include "runtime/rig.h"
#include "runtime/runner.h"
#include "shardfit/job.h"

namespace shardfit {

/// What rank 0 and the other processes say to each other before a model runs.
class Job::State {
 public:
  explicit State(std::shared_ptr<mpi::Processes> processes) : processes_(std::move(processes)) {}

  /// The job of several processes that this one is in, if any.
  static std::shared_ptr<State>& current();

  mpi::Processes& processes() { return *processes_; }
  std::optional<int> status;  ///< Once it has ended.

  // On all ranks together.
  /// Calls `work` with the job's processes, or with this one alone. It refuses a rank that has been
  /// given something other than `name` to do.
  template <typename Work>
  static auto share_work(const char* name, const Work& work) {
    const std::shared_ptr<State> job = current();
    if (!job) return work(*connect_threads(1).front());
    Transport& ranks = job->processes();
    try {
      job->begin_work(name);
      return work(ranks);
    } catch (const DoesNotFitError&) {
      ranks.raise(Failure::of(std::current_exception(), ranks.rank()));
      throw;
    } catch (...) {
      return together(ranks, []() -> decltype(work(ranks)) { throw; });
    }
  }
  Neighbours neighbours();

  // On rank 0. An InputError names a rank that has another model, or other options.
  /// Where each process would run, by its own options and machine.
  std::vector<Seat> seats(ModelFiles::State& files, const PlacementOptions& options);
  /// `fetch_weights` in every process.
  void fetch(ModelFiles::State& files);
  std::unique_ptr<Runner> load(ModelFiles::State& files, const Plan& plan, const Rig& rig);

  /// On the others. It ends only by an error, which the end of the job is too.
  [[noreturn]] void follow(ModelFiles::State& files, const PlacementOptions& options,
                           const Plan* given);
  /// Up to the end of the job, for one that does not follow. Rank 0 must not wait for it.
  void refuse_commands();

 private:
  void command(const char* name);
  void begin_work(const char* name);
  void agree(const Json::Object& own);
  std::vector<Seat> survey(ModelFiles::State& files, const PlacementOptions& options);
  void fetch_alike(ModelFiles::State& files);

  std::shared_ptr<mpi::Processes> processes_;
  std::weak_ptr<Transport> lent_;  // To the model that is loaded.
};

}  // namespace shardfit
