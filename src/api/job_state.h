// The implementation of the public `Job`, which coordinates the processes of an MPI launch.
#pragma once

#include <memory>
#include <optional>

#include "api/files_state.h"
#include "distributed/mpi/mpi_transport.h"
#include "distributed/thread_transport.h"
#include "plan/parallel/rank_resources.h"
#include "runtime/env.h"
#include "runtime/runner.h"
#include "shardfit/job.h"

namespace shardfit {

/// Implements the commands that rank 0 sends to the other processes to set up a model.
class Job::State {
 public:
  explicit State(std::shared_ptr<mpi::MpiTransport> processes) : processes_(std::move(processes)) {}

  /// Returns the multi-process job that this process belongs to, or null.
  static std::shared_ptr<State>& current();

  mpi::MpiTransport& processes() { return *processes_; }
  std::optional<int> status;  ///< Exit status, once the job has ended.

  // All ranks must call the next two functions together.

  /// Calls `work` with the transport of the job, or with a one-rank transport if there is no job.
  /// Fails if any rank is running a different command than `name`.
  template <typename Work>
  static auto run_on_all_ranks(const char* name, const Work& work) {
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
      return run_collective(ranks, []() -> decltype(work(ranks)) { throw; });
    }
  }
  LocalRanks local_ranks();

  // Only rank 0 calls the next three functions. If a rank's model or options differ from rank 0's,
  // they throw an InputError that names the rank.

  /// Returns the resources that each process derives from its own options and machine.
  std::vector<RankResources> rank_resources(ModelFiles::State& files,
                                            const PlacementOptions& options);
  /// Calls `fetch_weights` in every process. Each rank then checks its options against `plan`.
  /// `load` does not repeat that check, because fault diagnosis reloads the model with a different
  /// context length and precision.
  void fetch(ModelFiles::State& files, const Plan& plan);
  std::unique_ptr<Runner> load(ModelFiles::State& files, const ExecutionPlan& plan,
                               const RuntimeEnv& env);

  /// Every rank except 0 calls this to execute rank 0's commands. It exits only by throwing, even
  /// when the job ends normally.
  [[noreturn]] void follow(ModelFiles::State& files, const PlacementOptions& options,
                           const Plan* given);
  /// Waits for the end of the job on a rank that does not call `follow`. Any command becomes an
  /// error, so that rank 0 is not left waiting.
  void refuse_commands();

 private:
  void send_command(const char* name);
  void begin_work(const char* name);
  void check_ranks_agree(const Json::Object& own);
  std::vector<RankResources> gather_resources(ModelFiles::State& files,
                                              const PlacementOptions& options);
  void fetch_and_compare_weights(ModelFiles::State& files);

  std::shared_ptr<mpi::MpiTransport> processes_;
  std::weak_ptr<Transport> model_transport_;  // Held by the loaded model, if any.
};

}  // namespace shardfit
