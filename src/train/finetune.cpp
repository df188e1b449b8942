#include "train/finetune.h"

#include <chrono>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/strings.h"
#include "train/checkpoints.h"
#include "train/dense_writer.h"
#include "train/stored_floats.h"

namespace shardfit::train {

Finetuning::Finetuning(Order order)
    : order_(std::move(order)),
      options_(order_.options),
      schedule_(options_,
                options_.steps.value_or(ceil_div(order_.example_count, rows_per_update()))) {
  if (order_.ranks.rank() != 0) return;
  const std::vector<int64_t> saved = checkpoint_steps(options_.output);
  if (!saved.empty() && !options_.resume && !options_.overwrite) {
    fail("{} has a checkpoint of step {}; pass --resume to go on, or --overwrite to start again",
         printable(options_.output.string()), saved.back());
  }
  if (options_.resume && !saved.empty()) saved_step_ = saved.back();
  if (options_.resume && saved.size() > 1) sound_step_ = saved.end()[-2];
  for (const int64_t step : saved) {
    std::error_code unknown;
    const File* start = order_.model.adapter.get();
    if (start == nullptr || !fs::equivalent(start->path().parent_path(),
                                            checkpoint_path(options_.output, step), unknown))
      continue;
    fail(
        "--adapter is a checkpoint in --output, which this run would remove; name another "
        "--output");
  }
  if (saved_step_ > schedule_.steps()) {
    fail("--resume finds a checkpoint of step {}, which is past the {} of this run; raise --steps",
         saved_step_, schedule_.steps());
  }
  // Checkpoints go into the output, so it cannot wait to appear until the end.
  output_.emplace(options_.output,
                  OutputFolder::Claim{.source = order_.files.source().folder(),
                                      .overwrite = options_.overwrite || saved_step_ > 0,
                                      .contents = contents(),
                                      .appears_at_once = options_.save_every.has_value()});
  const uint64_t state = state_bytes(order_.model);
  const uint64_t result =
      options_.full ? DenseWriter(order_.files, order_.model, options_.max_shard_size).bytes()
                    : state / 3;
  require_room(output_->path(), options_.save_every ? 2 * (state + result) : result);
}

OutputFolder::Contents Finetuning::contents() const {
  return options_.full ? OutputFolder::Contents::model : OutputFolder::Contents::adapter;
}

int64_t Finetuning::rows_per_update() const {
  return order_.batch * options_.grad_accum * order_.ranks.size();
}

void Finetuning::identify(Json::Object origins) {
  Transport& ranks = order_.ranks;
  Json adapter = order_.adapter_config;
  if (!adapter.is_null())
    adapter.set("base_model_name_or_path", nullptr);  // The model may have moved.
  identity_ = std::move(origins);
  identity_.insert(
      identity_.end(),
      {{"other weights to train: --full, or the adapter's settings", std::move(adapter)},
       {"other settings of the optimizer or its schedule", schedule_.identity()},
       {"another number of rows in an update", rows_per_update()},
       {"another --seed or order of rows", Json::Array{options_.seed, options_.shuffle}}});
  Json::Object shared = identity_;
  shared.emplace_back(
      "another --steps, --batch or --save-every",
      Json::Array{schedule_.steps(), order_.batch, Json::or_null(options_.save_every)});
  agree_with_first(shared, ranks);
  if (order_.examples != nullptr)
    identity_.emplace_back("other rows or another --max-seq-length", order_.examples->digest());
  if (saved_step_ > 0) check_state(checkpoint_path(options_.output, saved_step_), identity_);
  ranks.broadcast(std::as_writable_bytes(std::span(&saved_step_, 1)));
  if (!options_.resume) return;
  order_.reporter.warn(
      saved_step_ > 0 ? fmt::format("resuming after step {} of {}", saved_step_, schedule_.steps())
                      : "--resume finds no checkpoint, so this run starts from the first step");
}

FinetuneReport Finetuning::run(Site& site, Runner* teacher,
                               const std::function<void(const TrainingStep&)>& on_step) {
  Learned learned(site, order_.ranks);
  if (const int64_t pruned = learned.initialize(options_.seed); pruned > 0) {
    order_.reporter.warn(fmt::format("{} matrices are pruned, and keep their zeros", pruned));
  }
  if (output_) prepare(*output_, site);  // What can fail should not wait for the end.
  if (saved_step_ > 0)
    read_state(checkpoint_path(options_.output, saved_step_), order_.model, learned, order_.ranks);
  Trainer trainer(site, learned, teacher);
  for (int64_t step = saved_step_ + 1; step <= schedule_.steps(); ++step) {
    const TrainingStep done = update(step, site, learned, trainer);
    if (options_.save_every && (step % *options_.save_every == 0 || step == schedule_.steps())) {
      save_checkpoint(step, site, learned);
    }
    on_step(done);
  }
  learned.while_served([&] {
    write_weights(output_.value(), site, learned);
    output_.value().commit();
  });
  sound_step_ = saved_step_;
  remove_old_checkpoints();

  FinetuneReport report{.steps = schedule_.steps(), .rows = order_.example_count};
  if (order_.examples != nullptr) report.dropped_rows = order_.examples->dropped();
  for (const ParameterId id : learned.ids())
    report.trained_parameters += order_.model.parameters[id].elements();
  if (!options_.full) report.adapter = options_.output;
  return report;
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
  done.loss = scale * ranks.total(sum);
  done.grad_norm = learned.reduce_gradients();
  if (!std::isfinite(done.loss) || !std::isfinite(done.grad_norm)) {
    if (step == 1) site.check_weights();
    stop_at(step, std::isfinite(done.loss) ? "gradient" : "loss");
  }
  if (std::exchange(sound_step_, saved_step_) != saved_step_) remove_old_checkpoints();
  learned.update(schedule_.update(step, done.grad_norm));
  done.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
  return done;
}

void Finetuning::prepare(const OutputFolder& folder, const Site& site) const {
  if (options_.full)
    DenseWriter(order_.files, order_.model, options_.max_shard_size).prepare(folder, site.files());
}

void Finetuning::write_weights(const OutputFolder& folder, Site& site, Learned& learned) const {
  if (!options_.full)
    return write_adapter(folder.path(), order_.model, learned, order_.adapter_config);
  std::vector<float> values;
  DenseWriter(order_.files, order_.model, options_.max_shard_size)
      .write(folder, site.files(), [&](ParameterId id, int64_t expert, Range rows) {
        const Parameter& parameter = order_.model.parameters[id];
        const Matrix& matrix = parameter.matrix;
        if (parameter.is_buffer) {
          values.clear();
          std::ranges::copy(StoredFloats(parameter.source(), site.files()).read(rows),
                            std::back_inserter(values));
          return std::span<const float>(values);
        }
        values.resize(rows.size() * matrix.columns);
        learned.read(Learned::Array::weights, id,
                     (expert * matrix.rows + rows.begin) * matrix.columns, values);
        return std::span<const float>(values);
      });
}

void Finetuning::save_checkpoint(int64_t step, Site& site, Learned& learned) {
  learned.while_served([&] {
    const fs::path path = checkpoint_path(options_.output, step);
    if (std::ranges::count(checkpoint_steps(options_.output), step) > 0)
      fs::remove_all(path);  // An overwritten run's.
    OutputFolder folder(path, {.source = order_.files.source().folder(), .contents = contents()});
    prepare(folder, site);
    write_weights(folder, site, learned);
    write_state(folder.path(), order_.model, learned, identity_);
    folder.commit();
  });
  saved_step_ = step;
  remove_old_checkpoints();
}

void Finetuning::remove_old_checkpoints() const {
  if (!output_) return;
  for (const int64_t step : checkpoint_steps(options_.output)) {
    if (step != saved_step_ && step != sound_step_)
      fs::remove_all(checkpoint_path(options_.output, step));
  }
}

void Finetuning::stop_at(int64_t step, const char* culprit) const {
  const auto shown = [&](int64_t saved) {
    return printable(checkpoint_path(options_.output, saved).string());
  };
  std::string kept = saved_step_ == 0 ? "Nothing was saved" : shown(saved_step_) + " is kept";
  if (saved_step_ != sound_step_) kept += ", but has the weights that gave this";
  if (saved_step_ != sound_step_ && sound_step_ > 0)
    kept += "; " + shown(sound_step_) + " is sound";
  fail<CheckError>(
      "the {} of step {} is not finite; start a new run with a lower --learning-rate. {}", culprit,
      step, kept);
}

}  // namespace shardfit::train
