#pragma once

#include <optional>

#include "checkpoint/any_model.h"
#include "checkpoint/output_folder.h"
#include "model/adapters.h"
#include "runtime/rig.h"
#include "runtime/runner.h"
#include "shardfit/finetune.h"
#include "train/checkpoint_series.h"
#include "train/examples.h"
#include "train/learned.h"
#include "train/schedule.h"
#include "train/trainer.h"

namespace shardfit::train {

/// A run from its first update to its output. Every rank has one, and only rank 0's writes.
class Finetuning {
 public:
  struct Adapter {
    AdapterFiles files;
    std::vector<LowRank> pairs;
    AdapterBase base;                     ///< Only its flags are given.
    std::shared_ptr<hub::Source> source;  ///< Null for a new adapter.
  };
  struct Order {
    const FinetuneOptions& options;
    const AnyModel& files;
    const Description& model;  ///< From `prepare_training`.
    const Adapter* adapter;    ///< Null if the whole model trains.
    Examples* examples;        ///< Null on the other ranks.
    int64_t example_count;
    int64_t batch;
    Transport& ranks;
    const Reporter& reporter;
  };

  /// The key of `origins` for the adapter that training starts from.
  static constexpr const char* kAdapterDifference = "another --adapter";

  /// Claims the output, so that a refusal comes before any download.
  explicit Finetuning(const Order& order);

  /// `origins` say which weights training starts from, and who teaches, as `RunIdentity` wants.
  /// It refuses a checkpoint of another run. It returns false if a killed run had finished the
  /// work, which is now published.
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
  /// It returns the type in which the whole model was saved.
  SaveDtype write_weights(const fs::path& folder, Site& site, Learned& learned) const;
  void save_checkpoint(int64_t step, Site& site, Learned& learned);
  /// After an error, this tries to save a checkpoint that has only the state.
  void rescue(int64_t step, Learned& learned);
  OutputFolder::Contents contents() const;

  Order order_;
  const FinetuneOptions& options_;
  Schedule schedule_;
  Json::Object identity_;
  std::optional<OutputFolder> output_;
  AdapterBase base_;
  std::optional<CheckpointSeries> checkpoints_;
  int64_t resumed_step_ = 0;
};

}  // namespace shardfit::train
