#pragma once

#include <optional>

#include "checkpoint/any_model.h"
#include "checkpoint/output_folder.h"
#include "runtime/rig.h"
#include "runtime/runner.h"
#include "shardfit/finetune.h"
#include "train/examples.h"
#include "train/learned.h"
#include "train/schedule.h"
#include "train/trainer.h"

namespace shardfit::train {

/// A run from its first update to its output. Every rank has one, and only rank 0's writes.
class Finetuning {
 public:
  struct Order {
    const FinetuneOptions& options;
    const AnyModel& files;
    const Description& model;  ///< From `prepare_training`.
    Json adapter_config;       ///< Null if the whole model trains.
    Examples* examples;        ///< Null on the other ranks.
    int64_t example_count;
    int64_t batch;
    Transport& ranks;
    const Reporter& reporter;
  };

  /// Claims the output, so that a refusal comes before any download.
  explicit Finetuning(Order order);

  /// `origins` say which weights training starts from, and who teaches, as `write_state` wants.
  /// It refuses a checkpoint of another run.
  void identify(Json::Object origins);
  FinetuneReport run(Site& site, Runner* teacher,
                     const std::function<void(const TrainingStep&)>& on_step);

 private:
  int64_t rows_per_update() const;
  TrainingStep update(int64_t step, Site& site, Learned& learned, Trainer& trainer);
  void prepare(const OutputFolder& folder, const Site& site) const;
  void write_weights(const OutputFolder& folder, Site& site, Learned& learned) const;
  void save_checkpoint(int64_t step, Site& site, Learned& learned);
  /// All but the last, and the last whose weights have given a finite loss.
  void remove_old_checkpoints() const;
  [[noreturn]] void stop_at(int64_t step, const char* culprit) const;
  OutputFolder::Contents contents() const;

  Order order_;
  const FinetuneOptions& options_;
  Schedule schedule_;
  Json::Object identity_;
  std::optional<OutputFolder> output_;
  int64_t saved_step_ = 0;  // Of this run's last checkpoint.
  int64_t sound_step_ = 0;
};

}  // namespace shardfit::train
