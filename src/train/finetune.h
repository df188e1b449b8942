// The training loop of `finetune`, with checkpointing, resuming and saving the result.
#pragma once

#include <optional>

#include "checkpoint/model_source.h"
#include "checkpoint/writer/output_folder.h"
#include "model/passes/lora.h"
#include "runtime/runner.h"
#include "shardfit/finetune.h"
#include "train/dataset.h"
#include "train/optimizer_state.h"
#include "train/output/checkpoint_series.h"
#include "train/schedule.h"
#include "train/trainer.h"

namespace shardfit::train {

/// One fine-tuning run, from the first optimizer step to the saved output. Every rank has an
/// instance, and only rank 0 writes files.
class FinetuneJob {
 public:
  struct Adapter {
    AdapterFiles files;
    std::vector<LoraPair> lora_pairs;
    AdapterBaseModel
        base;  ///< Describes this run's base weights. The job computes `digest` in `prepare`.
  };
  struct Request {
    const FinetuneOptions& options;
    const ModelSource& files;
    const Graph& model;      ///< The graph after `prepare_training`.
    const Adapter* adapter;  ///< Null for full fine-tuning.
    TrainDataset* dataset;   ///< Null except on rank 0.
    int64_t example_count;
    int64_t batch;
    Transport& ranks;
    const Reporter& reporter;
  };

  /// The key in `source_identity` for the adapter that training starts from.
  static constexpr const char* kAdapterIdentityKey = "adapter";

  /// Claims the output folder, so that a conflict is reported before any download.
  explicit FinetuneJob(const Request& request);

  /// Starts the run, or finds the checkpoint to resume from. `source_identity` identifies the
  /// initial weights and the teacher. Throws on a checkpoint of a different run. Returns false if
  /// an earlier run finished training but was killed while publishing its result. That result is
  /// then moved into the output folder.
  bool start_or_resume(ResumeState::Identity source_identity);
  FinetuneReport run(Executor& executor, Runner* teacher, const FinetuneListener& listener);
  FinetuneReport report() const;

 private:
  int64_t global_batch_size() const;
  RunIdentity identity() const { return {identity_, *request_.dataset, !options_.steps}; }
  void resume(const Json& job);
  TrainingStep train_step(int64_t step, Executor& executor, OptimizerState& optimizer,
                          Trainer& trainer);
  bool should_stop(int64_t step, const FinetuneListener& listener) const;
  void prepare(const Executor& executor);
  /// Saves the model or the adapter, and returns the dtype that a full model was saved in.
  SaveDtype write_weights(const fs::path& folder, Executor& executor,
                          OptimizerState& optimizer) const;
  void save_checkpoint(int64_t step, Executor& executor, OptimizerState& optimizer);
  /// After a save fails, tries to save only what `--resume` needs: the weights and AdamW's moments.
  void save_emergency_checkpoint(int64_t step, OptimizerState& optimizer);

  Request request_;
  const FinetuneOptions& options_;
  OptimizerSchedule schedule_;
  ResumeState::Identity identity_;
  std::optional<OutputFolder> output_;
  AdapterBaseModel base_;
  std::optional<CheckpointSeries> checkpoints_;
  int64_t resumed_step_ = 0;
};

}  // namespace shardfit::train
