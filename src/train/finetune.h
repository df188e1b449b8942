// The training loop of `finetune`, with checkpointing, resuming and saving the result.
#pragma once

#include <optional>

#include "checkpoint/model_source.h"
#include "checkpoint/writer/output_folder.h"
#include "model/passes/lora.h"
#include "runtime/env.h"
#include "runtime/runner.h"
#include "shardfit/finetune.h"
#include "train/checkpoint_series.h"
#include "train/examples.h"
#include "train/learned.h"
#include "train/schedule.h"
#include "train/trainer.h"

namespace shardfit::train {

/// One fine-tuning run, from the first optimizer step to the saved output. Every rank has an
/// instance, and only rank 0 writes files.
class Finetuning {
 public:
  struct Adapter {
    AdapterFiles files;
    std::vector<LoraPair> pairs;
    AdapterBaseModel base;                ///< Only the quantization flags are set.
    std::shared_ptr<hub::Source> source;  ///< Null for a new adapter.
  };
  struct Order {
    const FinetuneOptions& options;
    const ModelSource& files;
    const Graph& model;      ///< The graph after `prepare_training`.
    const Adapter* adapter;  ///< Null for full fine-tuning.
    Examples* examples;      ///< Null except on rank 0.
    int64_t example_count;
    int64_t batch;
    Transport& ranks;
    const Reporter& reporter;
  };

  /// The key in `source_identity` for the adapter that training starts from.
  static constexpr const char* kAdapterDifference = "another --adapter";

  /// Claims the output folder, so that a conflict is reported before any download.
  explicit Finetuning(const Order& order);

  /// Starts the run, or finds the checkpoint to resume from. `source_identity` identifies the
  /// initial weights and the teacher, in the form of `RunIdentity::settings`. Throws on a
  /// checkpoint of a different run. Returns false if a killed run had already finished training, in
  /// which case its output is published.
  bool identify(Json::Object origins);
  FinetuneReport run(Site& site, Runner* teacher, const FinetuneListener& listener);
  FinetuneReport report() const;

 private:
  int64_t rows_per_update() const;
  RunIdentity identity() const;
  void resume(const Json& job);
  TrainingStep update(int64_t step, Site& site, Learned& learned, Trainer& trainer);
  bool should_stop(int64_t step, const FinetuneListener& listener) const;
  void prepare(const Site& site);
  /// Saves the model or the adapter, and returns the dtype that a full model was saved in.
  SaveDtype write_weights(const fs::path& folder, Site& site, Learned& learned) const;
  void save_checkpoint(int64_t step, Site& site, Learned& learned);
  /// Tries to save a checkpoint that holds only the optimizer state, after saving has failed.
  void rescue(int64_t step, Learned& learned);
  OutputFolder::Contents contents() const;

  Order order_;
  const FinetuneOptions& options_;
  Schedule schedule_;
  Json::Object identity_;
  std::optional<OutputFolder> output_;
  AdapterBaseModel base_;
  std::optional<CheckpointSeries> checkpoints_;
  int64_t resumed_step_ = 0;
};

}  // namespace shardfit::train
