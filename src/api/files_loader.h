// Loads a model from its files, both for `Model` and for fault recovery.
#pragma once

#include "api/files_state.h"
#include "health/model_loader.h"

namespace shardfit {

/// Loads a model in this process, or in all the processes of its MPI job.
class FilesLoader final : public ModelLoader {
 public:
  explicit FilesLoader(const ModelFiles& files);

  ModelFiles::State& files() const { return *files_.state_; }

  /// Recomputes a plan's byte counts, and throws if the plan cannot run on this machine.
  ExecutionPlan validate_plan(const Plan& given) const;
  /// Downloads the weights. It may also update `plan`, because the headers alone cannot always show
  /// whether the LM head is tied.
  void fetch(ExecutionPlan& plan) const;
  /// Returns the runtime environment, including any faults that `SHARDFIT_FAULT` injects.
  RuntimeEnv runtime_env_for(const Plan& plan, bool checks) const;

  const Reporter& reporter() const override { return files().reporter(); }
  bool is_multi_process() const override;
  ExecutionPlan plan(const PlacementOptions& options, const Workload& workload) override {
    return files().plan(options, workload);
  }
  ExecutionPlan resolve(const Plan& report) override {
    return from_report(report, files().graph(report));
  }
  std::vector<File> open_shards() override { return files().fetch_weights(); }
  std::unique_ptr<Runner> load(const ExecutionPlan& plan, const RuntimeEnv& env) override;

 private:
  ModelFiles files_;
  const cpu::Kernels& kernels_;
};

}  // namespace shardfit
