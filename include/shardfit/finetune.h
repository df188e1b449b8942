// Options and results of `ModelFiles::finetune` and `ModelFiles::merge`.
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
/// `automatic` keeps the source model's dtype. It switches to float32 if that dtype would round
/// away the updates from training.
enum class SaveDtype { automatic, float32, bfloat16, float16 };

/// Each member corresponds to the command-line flag of the same name. The batch size is set in
/// `PlacementOptions`. To continue training an existing adapter, set `PlacementOptions::adapter`.
struct FinetuneOptions {
  std::filesystem::path dataset;
  std::filesystem::path output;

  std::optional<int64_t> lora_rank;  ///< Defaults to 16.
  std::optional<double> lora_alpha;  ///< Defaults to twice the rank.
  std::vector<std::string> lora_targets;
  bool full = false;
  /// A model to distill from. Its predictions replace the data's tokens as targets.
  std::string teacher;

  std::optional<int64_t> steps;         ///< Defaults to one epoch.
  std::optional<double> learning_rate;  ///< Defaults to 2e-4, or 2e-5 with `full`.
  LrSchedule lr_schedule = LrSchedule::constant;
  int64_t warmup_steps = 0;
  double weight_decay = 0;
  double max_grad_norm = 1;  ///< 0 disables gradient clipping.
  int64_t grad_accum = 1;
  /// Forces gradient checkpointing. Otherwise the planner uses it only if memory is short.
  bool recompute = false;
  bool checks = true;  ///< See `CheckOptions::checks`.

  std::optional<int64_t> max_seq_length;
  bool shuffle = true;
  uint64_t seed = 0;

  std::optional<int64_t> save_every;
  bool resume = false;
  bool overwrite = false;
  uint64_t max_shard_size = 5'000'000'000;

  std::filesystem::path recipe;
  std::optional<int64_t> num_calibration_samples;  ///< For the recipe's one-shot stages.
  SaveDtype save_dtype = SaveDtype::automatic;     ///< Applies only with `full`.
  bool force = false;                              ///< For the recipe's one-shot stages.
};

/// Statistics of one optimizer step.
struct TrainingStep {
  int64_t step = 0;      ///< Counted from 1.
  int64_t steps = 0;     ///< Total number of steps in the run.
  double loss = 0;       ///< Loss before the update, in nats per supervised token.
  double grad_norm = 0;  ///< Gradient norm before clipping.
  int64_t tokens = 0;    ///< Number of supervised tokens in this step.
  double learning_rate = 0;
  double seconds = 0;
};

/// Callbacks during training. An exception from a callback ends the run, and the last checkpoint is
/// kept.
struct FinetuneListener {
  std::function<void(const Plan&)> on_plan;  ///< Called before the model is loaded.
  std::function<void(const TrainingStep&)> on_step;
  /// Called on every rank after each optimizer step. If it returns true, the run saves a checkpoint
  /// and returns.
  std::function<bool()> should_stop;
  /// Called once the finished files are in the output folder. With a recipe, it is called after
  /// each training stage.
  std::function<void()> on_saved;
};

struct FinetuneReport {
  int64_t steps = 0;
  int64_t rows = 0;
  int64_t dropped_rows = 0;  ///< Rows skipped because they have no supervised token.
  int64_t trained_parameters = 0;
  std::filesystem::path adapter;  ///< The folder of the adapter that was written, if any.
  /// The folder from which `resume` continues. It is set only if `should_stop` ended the run early.
  std::filesystem::path checkpoint;
};

struct MergeOptions {
  std::string adapter;
  std::filesystem::path output;
  bool overwrite = false;
  bool fill_zeros = false;  ///< Allows merging into a pruned model, which makes it dense.
  std::string scheme;       ///< If set, the result is quantized to this scheme by round-to-nearest.
  std::optional<int64_t> group_size;
  uint64_t max_shard_size = 5'000'000'000;
  SaveDtype save_dtype = SaveDtype::automatic;
  /// Merges even if the adapter was trained on other base weights, or if part of its effect would
  /// be lost.
  bool force = false;
  bool resume = false;  ///< Finishes an interrupted merge.
};

}  // namespace shardfit
