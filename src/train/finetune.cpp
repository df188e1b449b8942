#include "train/finetune.h"

#include <chrono>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/strings.h"
#include "checkpoint/writer/side_files.h"
#include "train/adapter_base.h"
#include "train/dense_writer.h"
#include "train/end_tokens.h"
#include "train/stored_floats.h"

namespace shardfit::train {

Finetuning::Finetuning(const Order& order)
    : order_(order),
      options_(order_.options),
      schedule_(options_,
                options_.steps.value_or(ceil_div(order_.example_count, rows_per_update()))) {
  if (order_.ranks.rank() != 0) return;
  checkpoints_.emplace(options_, order_.model, schedule_.steps());
  output_.emplace(options_.output, OutputFolder::Options{.source = order_.files.source().folder(),
                                                         .overwrite = options_.overwrite,
                                                         .resume = options_.resume,
                                                         .contents = contents(),
                                                         .inputs = {options_.dataset},
                                                         .teacher = options_.teacher});
  const uint64_t state = state_bytes(order_.model);
  uint64_t result = state / 3;
  if (options_.full) {
    DenseWriter writer(order_.files, order_.model, options_.max_shard_size);
    const bool may_widen = options_.save_dtype == SaveDtype::automatic;
    writer.set_dtype(may_widen ? SaveDtype::float32 : options_.save_dtype);
    result = writer.bytes();
  }
  require_disk_space(output_->path(), options_.save_every ? 2 * (state + result) : result);
}

OutputFolder::Contents Finetuning::contents() const {
  return options_.full ? OutputFolder::Contents::model : OutputFolder::Contents::adapter;
}

int64_t Finetuning::rows_per_update() const {
  return order_.batch * options_.grad_accum * order_.ranks.size();
}

RunIdentity Finetuning::identity() const {
  return {identity_, *order_.examples, !options_.steps};
}

bool Finetuning::identify(Json::Object origins) {
  Transport& ranks = order_.ranks;
  Json adapter;
  if (order_.adapter != nullptr) {
    adapter = order_.adapter->files.config.document();
    adapter.set("base_model_name_or_path", nullptr);  // The model may have moved.
  }
  identity_ = std::move(origins);
  identity_.insert(
      identity_.end(),
      {{"other weights to train: --full, or the adapter's settings", std::move(adapter)},
       {Schedule::kDifference, schedule_.identity()},
       {"another number of rows in an update", rows_per_update()},
       {"another --seed or order of rows", Json::Array{options_.seed, options_.shuffle}}});
  Json::Object shared = identity_;
  shared.emplace_back(
      "another --steps, --batch or --save-every",
      Json::Array{schedule_.steps(), order_.batch, Json::or_null(options_.save_every)});
  check_matches_rank0(shared, ranks);
  bool is_done = false;
  if (output_) {
    // A run that is not resumed may have read only the rows that it needs.
    const int64_t rows = options_.shuffle ? INT64_MAX : schedule_.steps() * rows_per_update();
    Json run = shared;
    // An adapter that is trained in place is overwritten by the result, so its identity is left
    // out.
    if (starts_from(order_.model, options_.output)) run.set(kAdapterDifference, nullptr);
    const Json job = Json::Array{run, order_.examples->digest(rows), options_.max_shard_size,
                                 static_cast<int>(options_.save_dtype)};
    if (options_.resume && !output_->has_finished(job)) resume(job);
    is_done = output_->begin(job, resumed_step_ > 0).has_value();
    if (!is_done) checkpoints_.value().check_names(*output_);
  }
  ranks.broadcast(std::as_writable_bytes(std::span(&is_done, 1)));
  ranks.broadcast(std::as_writable_bytes(std::span(&resumed_step_, 1)));
  if (options_.resume && !is_done) {
    order_.reporter.warn(
        resumed_step_ > 0
            ? fmt::format("resuming after step {} of {}", resumed_step_, schedule_.steps())
            : "--resume finds no checkpoint, so this run starts from the first step");
  }
  return !is_done;
}

void Finetuning::resume(const Json& job) {
  const StateMatch found =
      checkpoints_.value().resume(identity(), output_.value().resumes_overwrite(job));
  resumed_step_ = checkpoints_.value().last_step();
  const bool quantizes = order_.adapter != nullptr && !order_.adapter->base.flags().empty();
  if (found.is_of_first_release && quantizes) {
    order_.reporter.warn(
        "the checkpoint is from an earlier release, whose --quantize chose worse scales. The run "
        "goes on with the corrected weights, so its loss may jump");
  }
  if (!found.has_other_tokens) return;
  order_.reporter.warn(
      "the checkpoint is from an earlier release, which made other tokens of the data set. The run "
      "goes on with the corrected tokens, and cannot check that the rows are the same");
}

FinetuneReport Finetuning::report() const {
  FinetuneReport report{.steps = schedule_.steps(), .rows = order_.example_count};
  if (order_.examples != nullptr) report.dropped_rows = order_.examples->dropped();
  for (const Parameter& parameter : order_.model.parameters)
    report.trained_parameters += parameter.requires_grad ? parameter.elements() : 0;
  if (!options_.full) report.adapter = options_.output;
  return report;
}

FinetuneReport Finetuning::run(Site& site, Runner* teacher, const FinetuneListener& listener) {
  Learned learned(site, order_.ranks);
  if (const int64_t pruned = learned.initialize(options_.seed); pruned > 0) {
    order_.reporter.warn(fmt::format("{} matrices are pruned, and keep their zeros", pruned));
  }
  if (output_) prepare(site);  // Errors should show before training, not after it.
  if (resumed_step_ > 0)
    read_state(checkpoint_path(options_.output, resumed_step_), order_.model, learned,
               order_.ranks);
  Trainer trainer(site, learned, teacher);
  for (int64_t step = resumed_step_ + 1; step <= schedule_.steps(); ++step) {
    const TrainingStep done = update(step, site, learned, trainer);
    const bool stops = should_stop(step, listener);
    const bool is_due = is_checkpoint_due(options_, step, schedule_.steps());
    if (stops || is_due) save_checkpoint(step, site, learned);
    listener.on_step(done);
    if (!stops) continue;
    FinetuneReport stopped = report();
    stopped.steps = step;
    stopped.adapter.clear();
    stopped.checkpoint = checkpoint_path(options_.output, step);
    return stopped;
  }
  learned.while_served([&] {
    try {
      if (write_weights(output_.value().path(), site, learned) != options_.save_dtype)
        order_.reporter.warn(kSavedInFloat32);
    } catch (const Error&) {
      rescue(schedule_.steps(), learned);
      throw;
    }
    output_.value().commit({.discarded = checkpoints_.value().finish()});
  });
  return report();
}

bool Finetuning::should_stop(int64_t step, const FinetuneListener& listener) const {
  const bool is_asked = listener.should_stop && listener.should_stop();
  if (order_.ranks.all_reduce_scalar(is_asked ? 1 : 0) == 0 || step == schedule_.steps())
    return false;
  // If foreign files occupy this step's checkpoint folder, the run stops at a later step.
  const bool is_taken = checkpoints_ && checkpoints_->is_taken(step);
  return order_.ranks.all_reduce_scalar(is_taken ? 1 : 0) == 0;
}

TrainingStep Finetuning::update(int64_t step, Site& site, Learned& learned, Trainer& trainer) {
  const auto started = std::chrono::steady_clock::now();
  Transport& ranks = order_.ranks;
  TrainingStep done{
      .step = step, .steps = schedule_.steps(), .learning_rate = schedule_.learning_rate(step)};
  std::vector<Example> own;
  for (int64_t row = 0; row < rows_per_update(); ++row) {
    Example example = shared_example(order_.examples, (step - 1) * rows_per_update() + row, ranks);
    done.tokens += std::ssize(example.targets());
    if (row / order_.batch % ranks.size() == ranks.rank()) own.push_back(std::move(example));
  }
  const double scale = 1 / static_cast<double>(done.tokens);
  double sum = 0;
  for (int64_t part = 0; part < options_.grad_accum; ++part) {
    sum += trainer.accumulate(std::span(own).subspan(part * order_.batch, order_.batch),
                              static_cast<float>(scale));
  }
  site.vouch();
  done.loss = scale * ranks.all_reduce_scalar(sum);
  done.grad_norm = learned.reduce_gradients();
  if (!std::isfinite(done.loss) || !std::isfinite(done.grad_norm)) {
    if (step == 1) site.check_weights();
    fail<CheckError>(
        "the {} of step {} is not finite; start a new run with a lower --learning-rate. {}",
        std::isfinite(done.loss) ? "gradient" : "loss", step,
        checkpoints_ ? checkpoints_->describe() : "");
  }
  if (checkpoints_) checkpoints_->confirm_last(output_.value());
  learned.update(schedule_.update(step, done.grad_norm));
  done.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
  return done;
}

void Finetuning::prepare(const Site& site) {
  const fs::path& folder = output_.value().path();
  if (options_.full) {
    DenseWriter(order_.files, order_.model, options_.max_shard_size).prepare(folder, site.files());
  } else {
    base_ = order_.adapter->base;
    base_.digest = base_digest(order_.model, order_.adapter->pairs, site.files());
    if (order_.adapter->source) copy_adapter_side_files(*order_.adapter->source, folder);
  }
  for (const TokenId token : order_.examples->end_tokens()) {
    if (std::ranges::count(base_.end_tokens, token) == 0) base_.end_tokens.push_back(token);
  }
}

SaveDtype Finetuning::write_weights(const fs::path& folder, Site& site, Learned& learned) const {
  if (!options_.full) {
    write_adapter(folder, order_.model, learned, order_.adapter->files, base_);
    return options_.save_dtype;
  }
  std::vector<float> values;
  const auto values_of = [&](ParameterId id, int64_t expert, Range rows) {
    const Parameter& parameter = order_.model.parameters[id];
    const Matrix& matrix = parameter.matrix;
    if (parameter.is_buffer) {
      values.clear();
      std::ranges::copy(StoredFloats(parameter.source(), site.files()).read(rows),
                        std::back_inserter(values));
      return std::span<const float>(values);
    }
    values.resize(rows.size() * matrix.columns);
    learned.read(Learned::Array::weights, id, (expert * matrix.rows + rows.begin) * matrix.columns,
                 values);
    return std::span<const float>(values);
  };
  DenseWriter writer(order_.files, order_.model, options_.max_shard_size);
  const SaveDtype dtype = writer.choose_dtype(options_.save_dtype, learned.ids(), site.files(),
                                              values_of, order_.reporter);
  writer.write(folder, site.files(), values_of);
  add_end_tokens(folder, base_.end_tokens);
  return dtype;
}

void Finetuning::save_checkpoint(int64_t step, Site& site, Learned& learned) {
  learned.while_served([&] {
    const fs::path& stage = output_.value().path();
    try {
      checkpoints_.value().save(step, output_.value(), [&](const fs::path& folder) {
        // The side files come from the staging folder, because the source may have changed.
        for (const std::string& name : result_files(stage))
          copy_model_file(stage / name, folder / name);
        write_weights(folder, site, learned);
        write_state(folder, order_.model, learned, identity(), !options_.save_every);
      });
    } catch (const Error&) {
      rescue(step, learned);
      throw;
    }
  });
}

// The optimizer state needs nothing from the source files, and is float32, so it cannot overflow.
void Finetuning::rescue(int64_t step, Learned& learned) {
  CheckpointSeries& checkpoints = checkpoints_.value();
  const OutputFolder& output = output_.value();
  if (step == checkpoints.last_step()) return;
  try {
    for (const std::string& name : result_files(output.path())) {
      if (is_weight_file(name)) erase_path(output.path() / name);
    }
    checkpoints.save(step, output, [&](const fs::path& folder) {
      write_state(folder, order_.model, learned, identity(), !options_.save_every);
    });
    order_.reporter.warn(fmt::format(
        "the state after step {} is saved in {}; once the error below is mended, --resume goes on",
        step, printable(checkpoints.last_path().string())));
  } catch (const Error& error) {
    order_.reporter.warn(fmt::format("no checkpoint could be saved: {}", error.what()));
  }
}

}  // namespace shardfit::train
