#pragma once

#include <memory>
#include <optional>

#include "api/files_state.h"
#include "comm/mpi/processes.h"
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
  /// Refuses a rank that has been given something else to do.
  void begin_compress();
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
  void agree(const Json::Object& own);
  std::vector<Seat> survey(ModelFiles::State& files, const PlacementOptions& options);
  void fetch_alike(ModelFiles::State& files);

  std::shared_ptr<mpi::Processes> processes_;
  std::weak_ptr<Transport> lent_;  // To the model that is loaded.
};

}  // namespace shardfit
