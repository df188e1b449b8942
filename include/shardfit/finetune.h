#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "shardfit/plan.h"

namespace shardfit {

enum class LrSchedule { constant, linear, cosine };
/// `automatic` is the source's type if that keeps what was learned, and float32 otherwise.
enum class SaveDtype { automatic, float32, bfloat16, float16 };

/// Each member is the command-line flag of the same name. The batch, and an adapter to train
/// further, are among the `PlacementOptions`.
struct FinetuneOptions {
  std::filesystem::path dataset;
  std::filesystem::path output;

  std::optional<int64_t> lora_rank;  ///< By default 16.
  std::optional<double> lora_alpha;  ///< By default twice the rank.
  std::vector<std::string> lora_targets;
  bool full = false;
  std::string teacher;

  std::optional<int64_t> steps;         ///< By default one pass over the data.
  std::optional<double> learning_rate;  ///< By default 2e-4, or 2e-5 with `full`.
  LrSchedule lr_schedule = LrSchedule::constant;
  int64_t warmup_steps = 0;
  double weight_decay = 0;
  double max_grad_norm = 1;  ///< 0 never clips.
  int64_t grad_accum = 1;
  bool recompute = false;  ///< Without it, the planner recomputes only if memory is short.
  bool checks = true;      ///< As in `CheckOptions`.

  std::optional<int64_t> max_seq_length;
  bool shuffle = true;
  uint64_t seed = 0;

  std::optional<int64_t> save_every;
  bool resume = false;
  bool overwrite = false;
  uint64_t max_shard_size = 5'000'000'000;

  std::filesystem::path recipe;
  std::optional<int64_t> num_calibration_samples;  ///< For the recipe's one-shot stages.
  SaveDtype save_dtype = SaveDtype::automatic;     ///< With `full`.
  bool force = false;                              ///< For the recipe's one-shot stages.
};

/// One update of the weights.
struct TrainingStep {
  int64_t step = 0;      ///< From 1.
  int64_t steps = 0;     ///< Of the whole run.
  double loss = 0;       ///< Before the update, in nats a supervised token.
  double grad_norm = 0;  ///< Before clipping.
  int64_t tokens = 0;    ///< The supervised ones.
  double learning_rate = 0;
  double seconds = 0;
};

/// Throwing from any of these ends the run, which keeps its last checkpoint.
struct FinetuneListener {
  std::function<void(const Plan&)> on_plan;  ///< Before the model is loaded.
  std::function<void(const TrainingStep&)> on_step;
  /// Asked after each update, on every rank. On true the run saves a checkpoint and returns.
  std::function<bool()> should_stop;
  /// The output is published. A recipe calls this after each stage that trains.
  std::function<void()> on_saved;
};

struct FinetuneReport {
  int64_t steps = 0;
  int64_t rows = 0;
  int64_t dropped_rows = 0;  ///< For having no token to train on.
  int64_t trained_parameters = 0;
  std::filesystem::path adapter;  ///< The folder of the one that was written, if any.
  /// Set if `should_stop` ended the run before its last step. `resume` goes on from this folder.
  std::filesystem::path checkpoint;
};

struct MergeOptions {
  std::string adapter;
  std::filesystem::path output;
  bool overwrite = false;
  bool fill_zeros = false;  ///< Allows a pruned model, which comes out dense.
  std::string scheme;       ///< Rounds the result to nearest.
  std::optional<int64_t> group_size;
  uint64_t max_shard_size = 5'000'000'000;
  SaveDtype save_dtype = SaveDtype::automatic;
  bool force = false;   ///< Merges into other weights than the adapter's own, or at a loss.
  bool resume = false;  ///< Finishes a merge that was killed.
};

}  // namespace shardfit
