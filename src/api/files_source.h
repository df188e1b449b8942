#pragma once

#include "api/files_state.h"
#include "verify/model_source.h"

namespace shardfit {

/// Loads a model from its files: in this process, or in all those of its job.
class FilesSource final : public ModelSource {
 public:
  explicit FilesSource(const ModelFiles& files);

  ModelFiles::State& files() const { return *files_.state_; }

  /// Counts a plan afresh, and refuses one that cannot run here.
  Plan accepted(const Plan& given) const;
  /// Downloads the weights. A plan may count differently afterwards.
  void fetch() const;
  /// With the faults that a drill orders.
  Rig rig_for(const Plan& plan, bool checks) const;

  const Reporter& reporter() const override { return files().reporter(); }
  bool is_shared() const override;
  Plan plan(const PlacementOptions& options, const Workload& workload) override {
    return files_.plan(options, workload);
  }
  std::shared_ptr<const Description> description(const Plan& plan) override {
    return files().description(plan);
  }
  std::vector<File> open_shards() override { return files().fetch_weights(); }
  std::unique_ptr<Runner> load(const Plan& plan, const Rig& rig) override;

 private:
  void warn_if_memory_is_short(const Plan& plan) const;

  ModelFiles files_;
  const cpu::Kernels& kernels_;
};

}  // namespace shardfit
