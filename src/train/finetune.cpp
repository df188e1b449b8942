#include "train/finetune.h"

#include <chrono>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/strings.h"
#include "checkpoint/writer/side_files.h"
#include "train/float_weight_reader.h"
#include "train/output/adapter_base.h"
#include "train/output/dense_writer.h"
#include "train/output/end_tokens.h"

namespace shardfit::train {

FinetuneJob::FinetuneJob(const Request& request)
    : request_(request),
      options_(request_.options),
      schedule_(options_,
                options_.steps.value_or(ceil_div(request_.example_count, global_batch_size()))) {
  if (request_.ranks.rank() != 0) return;
  checkpoints_.emplace(options_, request_.model, schedule_.steps());
  const auto contents =
      options_.full ? OutputFolder::Contents::model : OutputFolder::Contents::adapter;
  output_.emplace(options_.output, OutputFolder::Options{.source = request_.files.folder(),
                                                         .overwrite = options_.overwrite,
                                                         .resume = options_.resume,
                                                         .contents = contents,
                                                         .inputs = {options_.dataset},
                                                         .teacher = options_.teacher});
  const uint64_t state = state_bytes(request_.model);
  uint64_t result = state / 3;
  if (options_.full) {
    DenseWriter writer(request_.files, request_.model, options_.max_shard_size);
    const bool may_upcast = options_.save_dtype == SaveDtype::automatic;
    writer.set_dtype(may_upcast ? SaveDtype::float32 : options_.save_dtype);
    result = writer.file_bytes();
  }
  require_disk_space(output_->path(), options_.save_every ? 2 * (state + result) : result);
}

int64_t FinetuneJob::global_batch_size() const {
  return request_.batch * options_.grad_accum * request_.ranks.size();
}

bool FinetuneJob::start_or_resume(ResumeState::Identity source_identity) {
  Transport& ranks = request_.ranks;
  Json adapter;
  if (request_.adapter != nullptr) {
    adapter = request_.adapter->files.config.document();
    adapter.set("base_model_name_or_path", nullptr);  // The model may have moved.
  }
  identity_ = std::move(source_identity);
  identity_.insert(identity_.end(),
                   {{"trainable", "other weights to train: --full, or the adapter's settings",
                     std::move(adapter)},
                    {OptimizerSchedule::kIdentityKey,
                     "other settings of the optimizer or its schedule", schedule_.identity()},
                    {"global_batch_size", "another global batch size", global_batch_size()},
                    {"row_order", "another --seed or order of rows",
                     Json::Array{options_.seed, options_.shuffle}}});
  ResumeState::Identity shared = identity_;
  shared.push_back(
      {"steps", "another --steps, --batch or --save-every",
       Json::Array{schedule_.steps(), request_.batch, Json::or_null(options_.save_every)}});
  check_matches_rank0(ResumeState::by_description(shared), ranks);
  bool is_done = false;
  if (output_) {
    // A run that is not resumed may have read only the rows that it needs.
    const int64_t rows = options_.shuffle ? INT64_MAX : schedule_.steps() * global_batch_size();
    // An adapter that is trained in place is overwritten by the result, so its identity is left
    // out.
    if (starts_from(request_.model, options_.output))
      std::ranges::find(shared, kAdapterIdentityKey, &ResumeState::Field::key)->value = nullptr;
    const Json job = Json::Array{ResumeState::as_job(shared), request_.dataset->digest(rows),
                                 options_.max_shard_size, static_cast<int>(options_.save_dtype)};
    if (options_.resume && !output_->has_finished(job)) resume(job);
    is_done = output_->begin(job, resumed_step_ > 0).has_value();
    if (!is_done) checkpoints_.value().check_names(*output_);
  }
  ranks.broadcast(std::as_writable_bytes(std::span(&is_done, 1)));
  ranks.broadcast(std::as_writable_bytes(std::span(&resumed_step_, 1)));
  if (options_.resume && !is_done) {
    request_.reporter.warn(
        resumed_step_ > 0
            ? fmt::format("resuming after step {} of {}", resumed_step_, schedule_.steps())
            : "--resume finds no checkpoint, so this run starts from the first step");
  }
  return !is_done;
}

void FinetuneJob::resume(const Json& job) {
  const StateMatch found =
      checkpoints_.value().resume(identity(), output_.value().resumes_overwrite(job));
  resumed_step_ = checkpoints_.value().last_step();
  const bool quantizes = request_.adapter != nullptr && !request_.adapter->base.flags().empty();
  if (found.is_from_first_release && quantizes) {
    request_.reporter.warn(
        "the checkpoint is from an earlier release, whose --quantize chose worse scales. The run "
        "goes on with the corrected weights, so its loss may jump");
  }
  if (!found.tokenization_changed) return;
  request_.reporter.warn(
      "the checkpoint is from an earlier release, which tokenized the data set differently. The "
      "run goes on with the corrected tokens, and cannot check that the rows are the same");
}

FinetuneReport FinetuneJob::report() const {
  FinetuneReport report{.steps = schedule_.steps(), .rows = request_.example_count};
  if (request_.dataset != nullptr) report.dropped_rows = request_.dataset->dropped();
  for (const Parameter& parameter : request_.model.parameters)
    report.trained_parameters += parameter.requires_grad ? parameter.elements() : 0;
  if (!options_.full) report.adapter = options_.output;
  return report;
}

FinetuneReport FinetuneJob::run(Executor& executor, Runner* teacher,
                                const FinetuneListener& listener) {
  OptimizerState optimizer(executor, request_.ranks);
  if (const int64_t pruned = optimizer.initialize(options_.seed); pruned > 0) {
    request_.reporter.warn(fmt::format("{} matrices are pruned, and keep their zeros", pruned));
  }
  if (output_) prepare(executor);  // Errors should show before training, not after it.
  if (resumed_step_ > 0)
    read_state(checkpoint_path(options_.output, resumed_step_), request_.model, optimizer,
               request_.ranks);
  Trainer trainer(executor, optimizer, teacher);
  for (int64_t step = resumed_step_ + 1; step <= schedule_.steps(); ++step) {
    const TrainingStep step_report = train_step(step, executor, optimizer, trainer);
    const bool stops = should_stop(step, listener);
    const bool is_due = is_checkpoint_due(options_, step, schedule_.steps());
    if (stops || is_due) save_checkpoint(step, executor, optimizer);
    listener.on_step(step_report);
    if (!stops) continue;
    FinetuneReport stopped = report();
    stopped.steps = step;
    stopped.adapter.clear();
    stopped.checkpoint = checkpoint_path(options_.output, step);
    return stopped;
  }
  optimizer.with_full_state([&] {
    try {
      if (write_weights(output_.value().path(), executor, optimizer) != options_.save_dtype)
        request_.reporter.warn(kSavedInFloat32);
    } catch (const Error&) {
      save_emergency_checkpoint(schedule_.steps(), optimizer);
      throw;
    }
    output_.value().commit({.discarded = checkpoints_.value().finish()});
  });
  return report();
}

bool FinetuneJob::should_stop(int64_t step, const FinetuneListener& listener) const {
  const bool is_asked = listener.should_stop && listener.should_stop();
  if (request_.ranks.all_reduce_scalar(is_asked ? 1 : 0) == 0 || step == schedule_.steps())
    return false;
  // If foreign files occupy this step's checkpoint folder, the run stops at a later step.
  const bool is_taken = checkpoints_ && checkpoints_->is_taken(step);
  return request_.ranks.all_reduce_scalar(is_taken ? 1 : 0) == 0;
}

TrainingStep FinetuneJob::train_step(int64_t step, Executor& executor, OptimizerState& optimizer,
                                     Trainer& trainer) {
  const auto started = std::chrono::steady_clock::now();
  Transport& ranks = request_.ranks;
  TrainingStep step_report{
      .step = step, .steps = schedule_.steps(), .learning_rate = schedule_.learning_rate(step)};
  std::vector<Example> local_examples;
  for (int64_t row = 0; row < global_batch_size(); ++row) {
    std::vector<TokenId> marked;
    if (ranks.rank() == 0) marked = request_.dataset->at((step - 1) * global_batch_size() + row);
    ranks.broadcast_list(marked);
    Example example(std::move(marked));
    step_report.tokens += std::ssize(example.targets());
    if (row / request_.batch % ranks.size() == ranks.rank())
      local_examples.push_back(std::move(example));
  }
  const double scale = 1 / static_cast<double>(step_report.tokens);
  double sum = 0;
  for (int64_t micro_batch = 0; micro_batch < options_.grad_accum; ++micro_batch) {
    sum += trainer.accumulate(
        std::span(local_examples).subspan(micro_batch * request_.batch, request_.batch),
        static_cast<float>(scale));
  }
  executor.verify();
  step_report.loss = scale * ranks.all_reduce_scalar(sum);
  step_report.grad_norm = optimizer.reduce_gradients();
  if (!std::isfinite(step_report.loss) || !std::isfinite(step_report.grad_norm)) {
    if (step == 1) executor.check_weights();
    fail<CheckError>(
        "the {} of step {} is not finite; start a new run with a lower --learning-rate. {}",
        std::isfinite(step_report.loss) ? "gradient" : "loss", step,
        checkpoints_ ? checkpoints_->describe() : "");
  }
  if (checkpoints_) checkpoints_->confirm_last(output_.value());
  optimizer.update(schedule_.adam_step(step, step_report.grad_norm));
  step_report.seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
  return step_report;
}

void FinetuneJob::prepare(const Executor& executor) {
  const fs::path& folder = output_.value().path();
  if (options_.full) {
    DenseWriter(request_.files, request_.model, options_.max_shard_size)
        .prepare(folder, executor.files());
  } else {
    base_ = request_.adapter->base;
    base_.digest = base_digest(request_.model, request_.adapter->lora_pairs, executor.files());
    if (const auto& source = request_.adapter->files.source)
      copy_adapter_side_files(*source, folder);
  }
  for (const TokenId token : request_.dataset->end_tokens()) {
    if (std::ranges::count(base_.end_tokens, token) == 0) base_.end_tokens.push_back(token);
  }
}

SaveDtype FinetuneJob::write_weights(const fs::path& folder, Executor& executor,
                                     OptimizerState& optimizer) const {
  if (!options_.full) {
    write_adapter(folder, request_.model, optimizer, request_.adapter->files, base_);
    return options_.save_dtype;
  }
  std::vector<float> values;
  const auto values_of = [&](ParameterId id, int64_t expert, Range rows) {
    const Parameter& parameter = request_.model.parameters[id];
    const Matrix& matrix = parameter.matrix;
    if (parameter.is_buffer) {
      values = read_floats(parameter.source(), executor.files(), rows);
    } else {
      values.resize(rows.size() * matrix.columns);
      optimizer.read(OptimizerState::Array::weights, id,
                     (expert * matrix.rows + rows.begin) * matrix.columns, values);
    }
    return std::span<const float>(values);
  };
  DenseWriter writer(request_.files, request_.model, options_.max_shard_size);
  const SaveDtype dtype = writer.choose_dtype(options_.save_dtype, optimizer.ids(),
                                              executor.files(), values_of, request_.reporter);
  writer.write(folder, executor.files(), values_of);
  add_end_tokens(folder, base_.end_tokens);
  return dtype;
}

void FinetuneJob::save_checkpoint(int64_t step, Executor& executor, OptimizerState& optimizer) {
  optimizer.with_full_state([&] {
    const fs::path& staging_folder = output_.value().path();
    try {
      checkpoints_.value().save(step, output_.value(), [&](const fs::path& folder) {
        // The side files come from the staging folder, because the source may have changed.
        for (const std::string& name : result_files(staging_folder))
          copy_model_file(staging_folder / name, folder / name);
        write_weights(folder, executor, optimizer);
        write_state(folder, request_.model, optimizer, identity(), !options_.save_every);
      });
    } catch (const Error&) {
      save_emergency_checkpoint(step, optimizer);
      throw;
    }
  });
}

// The optimizer state needs nothing from the source files, and is float32, so it cannot overflow.
void FinetuneJob::save_emergency_checkpoint(int64_t step, OptimizerState& optimizer) {
  CheckpointSeries& checkpoints = checkpoints_.value();
  const OutputFolder& output = output_.value();
  if (step == checkpoints.last_step()) return;
  try {
    for (const std::string& name : result_files(output.path())) {
      if (is_weight_file(name)) erase_path(output.path() / name);
    }
    checkpoints.save(step, output, [&](const fs::path& folder) {
      write_state(folder, request_.model, optimizer, identity(), !options_.save_every);
    });
    request_.reporter.warn(fmt::format(
        "the state after step {} is saved in {}; once the error below is fixed, --resume goes on",
        step, printable(checkpoints.last_path().string())));
  } catch (const Error& error) {
    request_.reporter.warn(fmt::format("no checkpoint could be saved: {}", error.what()));
  }
}

}  // namespace shardfit::train
