#pragma once

#include <optional>

#include "checkpoint/any_model.h"
#include "checkpoint/output_folder.h"
#include "model/adapters.h"
#include "runtime/rig.h"
#include "runtime/runner.h"
#include "shardfit/finetune.h"
#include "train/checkpoints.h"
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
  explicit Finetuning(Order order);

  /// `origins` say which weights training starts from, and who teaches, as `RunIdentity` wants.
  /// It refuses a checkpoint of another run. It returns false if a killed run had finished the
  /// work, which is now published.
  bool identify(Json::Object origins);
  FinetuneReport run(Site& site, Runner* teacher, const FinetuneListener& listener);
  FinetuneReport report() const;

 private:
  int64_t rows_per_update() const;
  RunIdentity identity() const;
  void find_checkpoint(const Json& job);
  bool is_in_place() const;
  /// Refuses an output in which other files have taken the name of a checkpoint.
  void prepare_checkpoint_names() const;
  TrainingStep update(int64_t step, Site& site, Learned& learned, Trainer& trainer);
  bool should_stop(int64_t step, const FinetuneListener& listener) const;
  void prepare(const fs::path& folder, const Site& site) const;
  /// It returns the type in which the whole model was saved.
  SaveDtype write_weights(const fs::path& folder, Site& site, Learned& learned) const;
  fs::path new_checkpoint(int64_t step) const;
  /// Adds the state to such a folder, and moves it into the output.
  void deliver_checkpoint(const fs::path& folder, Learned& learned) const;
  /// After an error, this tries to save a checkpoint that has only the state.
  void rescue(int64_t step, Learned& learned) const;
  void save_checkpoint(int64_t step, Site& site, Learned& learned);
  /// All but the last, and the last whose weights have given a finite loss.
  std::vector<std::string> old_checkpoints() const;
  void remove_old_checkpoints() const;
  [[noreturn]] void stop_at(int64_t step, const char* culprit) const;
  OutputFolder::Contents contents() const;

  Order order_;
  const FinetuneOptions& options_;
  Schedule schedule_;
  Json::Object identity_;
  std::optional<OutputFolder> output_;
  AdapterBase base_;
  int64_t saved_step_ = 0;  // Of this run's last checkpoint.
  bool is_saved_step_temporary_ = false;
  int64_t sound_step_ = 0;
};

}  // namespace shardfit::train
