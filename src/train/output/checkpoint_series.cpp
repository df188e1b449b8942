#include "train/output/checkpoint_series.h"

#include <utility>

#include "base/error.h"
#include "base/strings.h"

namespace shardfit::train {

bool is_checkpoint_due(const FinetuneOptions& options, int64_t step, int64_t steps) {
  return options.save_every && (step % *options.save_every == 0 || step == steps);
}

CheckpointSeries::CheckpointSeries(const FinetuneOptions& options, const Graph& model,
                                   int64_t steps)
    : options_(options), steps_(steps) {
  const std::vector<int64_t> saved = checkpoint_steps(options.output);
  if (!saved.empty() && !options.resume && !options.overwrite) {
    fail("{} has a checkpoint of step {}; pass --resume to go on, or --overwrite to start again",
         printable(options.output.string()), saved.back());
  }
  for (const int64_t step : saved) {
    if (!starts_from(model, checkpoint_path(options.output, step))) continue;
    fail(
        "--adapter is a checkpoint in --output, which this run would remove; name another "
        "--output");
  }
}

bool CheckpointSeries::is_taken(int64_t step) const {
  return has_foreign_files(checkpoint_path(options_.output, step));
}

// A run with --overwrite that was killed may have left checkpoints of the run before it.
StateMatch CheckpointSeries::resume(const RunIdentity& identity, bool replaces_others) {
  std::string refusal;
  StateMatch found;
  for (const int64_t step : checkpoint_steps(options_.output)) {
    const StateMatch match = match_state(checkpoint_path(options_.output, step), identity);
    if (!match.mismatch.empty()) {
      refusal = match.mismatch;
    } else if (!replaces_others || (step <= steps_ && !match.tokenization_changed)) {
      confirmed_step_ = std::exchange(last_step_, step);
      found = match;
    }
  }
  if (last_step_ == 0 && !refusal.empty() && !replaces_others) throw InputError(refusal);
  if (last_step_ > steps_) {
    fail("--resume finds a checkpoint of step {}, which is past the {} of this run; raise --steps",
         last_step_, steps_);
  }
  if (last_step_ > 0) check_state(last_path());
  is_last_temporary_ = found.is_temporary;
  return found;
}

void CheckpointSeries::check_names(const OutputFolder& output) const {
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(options_.output, absent)) {
    const std::string name = entry.path().filename();
    // Release 0.1.0 wrote each checkpoint in such a folder first.
    if (name.starts_with(".checkpoint-") && name.ends_with(".shardfit-partial"))
      output.remove_subfolder(name);
    const int64_t step = checkpoint_step(name).value_or(0);
    if (step > last_step_ && step <= steps_ && is_checkpoint_due(options_, step, steps_) &&
        is_taken(step)) {
      fail("{} has files that are not shardfit's, and a checkpoint must go there; move it away",
           printable(entry.path().string()));
    }
  }
}

void CheckpointSeries::save(int64_t step, const OutputFolder& output,
                            const std::function<void(const fs::path&)>& write) {
  const std::string name = checkpoint_name(step);
  const fs::path folder = output.work_directory() / name;
  erase_path(folder);
  make_folders(folder);
  write(folder);
  // An overwritten run may have left this folder.
  if (!is_taken(step)) output.remove_subfolder(name);
  output.publish_subfolder(folder, name);
  last_step_ = step;
  for (const std::string& old : old_names()) output.remove_subfolder(old);
}

void CheckpointSeries::confirm_last(const OutputFolder& output) {
  if (std::exchange(confirmed_step_, last_step_) == last_step_) return;
  for (const std::string& old : old_names()) output.remove_subfolder(old);
}

std::vector<std::string> CheckpointSeries::finish() {
  if (is_last_temporary_ && !options_.save_every) last_step_ = 0;
  confirmed_step_ = last_step_;
  return old_names();
}

std::vector<std::string> CheckpointSeries::old_names() const {
  std::vector<std::string> names;
  for (const int64_t step : checkpoint_steps(options_.output)) {
    if (step != last_step_ && step != confirmed_step_ && !is_taken(step))
      names.push_back(checkpoint_name(step));
  }
  return names;
}

std::string CheckpointSeries::describe() const {
  const auto shown = [&](int64_t step) {
    return printable(checkpoint_path(options_.output, step).string());
  };
  std::string kept = last_step_ == 0 ? "Nothing was saved" : shown(last_step_) + " is kept";
  if (last_step_ != confirmed_step_) kept += ", but has the weights that gave this";
  if (last_step_ != confirmed_step_ && confirmed_step_ > 0)
    kept += "; " + shown(confirmed_step_) + " gave a finite loss";
  return kept;
}

}  // namespace shardfit::train
