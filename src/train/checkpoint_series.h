// Decides which checkpoints in a run's output are resumed from, kept and removed.
#pragma once

#include "checkpoint/output_folder.h"
#include "train/checkpoints.h"

namespace shardfit::train {

/// Whether `--save-every` asks for a checkpoint after that step of so many.
bool is_checkpoint_due(const FinetuneOptions& options, int64_t step, int64_t steps);

/// Only rank 0 has one. It keeps the last checkpoint, and the last whose weights have given a
/// finite loss.
class CheckpointSeries {
 public:
  /// Refuses an output whose checkpoints this run would lose. `options` must outlive it.
  CheckpointSeries(const FinetuneOptions& options, const Description& model, int64_t steps);

  /// The step of the last checkpoint that this run has saved or resumes from, or 0.
  int64_t last_step() const { return last_step_; }
  fs::path last_path() const { return checkpoint_path(options_.output, last_step_); }
  /// Whether files that are not shardfit's have taken the name of that step's checkpoint.
  bool is_taken(int64_t step) const;

  /// Finds the last checkpoint of this run. One of another run is refused, unless
  /// `replaces_others`.
  StateMatch resume(const RunIdentity& identity, bool replaces_others);
  /// Refuses an output in which a name that this run needs is taken.
  void check_names(const OutputFolder& output) const;

  /// `write` fills a new folder, which then appears in the output in one step.
  void save(int64_t step, const OutputFolder& output,
            const std::function<void(const fs::path&)>& write);
  /// Says that the weights of the last checkpoint have given a finite loss.
  void confirm_last(const OutputFolder& output);
  /// The names of the checkpoints that a finished run leaves no use for.
  std::vector<std::string> finish();
  /// Says what is kept, for the error of a loss that is not finite.
  std::string describe() const;

 private:
  std::vector<std::string> old_names() const;

  const FinetuneOptions& options_;
  int64_t steps_;
  int64_t last_step_ = 0;
  int64_t sound_step_ = 0;
  bool is_last_temporary_ = false;
};

}  // namespace shardfit::train
