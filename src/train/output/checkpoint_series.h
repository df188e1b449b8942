// Decides which checkpoints in a run's output are resumed from, kept and removed.
#pragma once

#include "checkpoint/writer/output_folder.h"
#include "train/output/checkpoints.h"

namespace shardfit::train {

/// Whether `--save-every` asks for a checkpoint after `step`, in a run of `steps` steps.
bool is_checkpoint_due(const FinetuneOptions& options, int64_t step, int64_t steps);

/// Manages a run's checkpoints on rank 0. It keeps the latest checkpoint, and the latest one whose
/// weights have produced a finite loss.
class CheckpointSeries {
 public:
  /// Throws if the output folder has checkpoints and neither `--resume` nor `--overwrite` is set.
  /// Also throws if `--adapter` is one of those checkpoints, because the run would remove it.
  /// `options` must outlive this.
  CheckpointSeries(const FinetuneOptions& options, const Graph& model, int64_t steps);

  /// Returns the step of the latest checkpoint that this run saved or resumed from, or 0.
  int64_t last_step() const { return last_step_; }
  fs::path last_path() const { return checkpoint_path(options_.output, last_step_); }
  /// Whether the checkpoint folder for `step` holds files that shardfit did not write.
  bool is_taken(int64_t step) const;

  /// Finds this run's latest checkpoint. If there are only checkpoints of a different run, throws
  /// unless `replaces_others` is set.
  StateMatch resume(const RunIdentity& identity, bool replaces_others);
  /// Throws if a checkpoint folder that this run needs holds files that shardfit did not write.
  void check_names(const OutputFolder& output) const;

  /// Calls `write` to fill a new folder, then moves the folder into the output atomically.
  void save(int64_t step, const OutputFolder& output,
            const std::function<void(const fs::path&)>& write);
  /// Records that the latest checkpoint's weights have produced a finite loss.
  void confirm_last(const OutputFolder& output);
  /// Ends the run, and returns the names of the checkpoints that can be deleted.
  std::vector<std::string> finish();
  /// Describes the kept checkpoints, for the error message about a non-finite loss.
  std::string describe() const;

 private:
  std::vector<std::string> old_names() const;

  const FinetuneOptions& options_;
  int64_t steps_;
  int64_t last_step_ = 0;
  int64_t confirmed_step_ = 0;
  bool is_last_temporary_ = false;
};

}  // namespace shardfit::train
