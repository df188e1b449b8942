// Runs a recipe that mixes one-shot compression and training, with resumable stages.

#include "api/finetune.h"

#include "api/files_loader.h"
#include "api/job_state.h"
#include "base/error.h"
#include "base/strings.h"
#include "checkpoint/writer/output_folder.h"
#include "checkpoint/writer/resume_state.h"
#include "checkpoint/writer/side_files.h"
#include "compress/compress.h"
#include "compress/recipe/recipe.h"
#include "compress/recipe/stages.h"
#include "hub/checksum.h"
#include "train/dataset.h"
#include "train/schedule.h"

namespace shardfit {
namespace {

class RecipeRun {
 public:
  RecipeRun(const ModelFiles& files, const FinetuneOptions& options,
            const PlacementOptions& placement)
      : files_(files),
        original_(FilesLoader(files).files()),
        options_(options),
        placement_(placement),
        document_(read_recipe_document(options.recipe)),
        parts_(recipe_parts(document_, printable(options.recipe.string()))),
        job_(Job::State::current()) {
    if (std::ranges::none_of(parts_, &RecipePart::trains)) {
      fail("{} has no stage with run_type: train; compress runs such a recipe",
           printable(options.recipe.string()));
    }
    if (!placement.adapter.empty() || !placement.quantize.empty() ||
        !placement.quantize_head.empty()) {
      fail("--recipe cannot go with --adapter, --quantize or --quantize-head");
    }
    if (options.dataset == "-" || fs::is_fifo(options.dataset))
      fail("each stage reads --dataset, so it must be a file");
    // A mistake in the flags or the data should not wait for the stages before it.
    for (size_t index = 0; index < parts_.size(); ++index) {
      if (parts_[index].trains) check_finetune(files, training(index, {}), placement);
    }
    if (!options.force && !options.resume) check_keeps_training();
    if (options.dataset.empty()) fail("give --dataset FILE to train on");
    if (is_leader())
      train::TrainDataset(options, 1, original_.model_config(), original_.encoder(), {});
  }

  FinetuneReport run(const FinetuneListener& listener) {
    const std::optional<Json> finished = is_leader() ? claim_output() : std::nullopt;
    if (!broadcast_from_leader(finished ? "finished" : "").empty())
      return {.adapter = finished ? adapter_path(*finished) : fs::path()};
    try {
      return run_parts(listener);
    } catch (const DoesNotFitError& error) {
      drop_empty_state();
      throw DoesNotFitError(with_resumable_suggestions(error.plan()));
    } catch (const std::exception&) {
      drop_empty_state();
      throw;
    }
  }

 private:
  bool is_leader() const { return !job_ || job_->processes().rank() == 0; }
  fs::path stage_folder(size_t index) const {
    return work_directory_ / fmt::format("stage-{}", index + 1);
  }
  /// Returns the file that holds the flags that a stage was trained with.
  static fs::path settings_file_of(const fs::path& stage_path) {
    return stage_path.string() + ".done";
  }
  /// A stage's config appears only once all its other files are there.
  static bool is_published(const fs::path& stage_path) {
    return fs::exists(stage_path / kModelConfigFile) ||
           fs::exists(stage_path / AdapterConfig::kFile);
  }
  fs::path adapter_path(const Json& inside) const {
    const auto* name = inside.get_if<std::string>();
    return name != nullptr ? options_.output / *name : fs::path();
  }
  std::string broadcast_from_leader(const std::string& text) const {
    return job_ ? job_->processes().broadcast_text(text) : text;
  }

  // If nothing is worth resuming, the next run should not need --overwrite.
  void drop_empty_state() const {
    if (!folder_) return;
    std::error_code absent;
    for (const auto& entry : fs::directory_iterator(folder_->work_directory(), absent)) {
      if (entry.is_directory() && !fs::is_empty(entry.path())) return;
    }
    fs::remove(folder_->work_directory() / OutputFolder::kStateFile);
  }

  bool quantizes(size_t index) const {
    return !parts_[index].trains &&
           !parse_recipe(parts_[index].document, "").quantization_modifiers.empty();
  }
  bool starts_quantized(size_t index) const {
    return index == 0 ? original_.model_config().quantization.method != QuantMethod::none
                      : quantizes(index - 1);
  }

  // Refuses to quantize weights again after they were trained in quantized form. The last stage
  // would detect this too, but only after the training.
  void check_keeps_training() const {
    bool has_trained_codes = false;
    for (size_t index = 0; index < parts_.size(); ++index) {
      has_trained_codes |= parts_[index].trains && starts_quantized(index);
      if (!has_trained_codes || !quantizes(index)) continue;
      fail(
          "the recipe trains quantized weights and then quantizes them again, which rounds away "
          "much of what was learned; train before quantizing, end the recipe with the training, or "
          "pass --force");
    }
  }

  // Returns a training stage's options. If the last stage starts from a quantized model, it trains
  // an adapter unless --full is given.
  FinetuneOptions training(size_t index, const fs::path& output) const {
    FinetuneOptions options = options_;
    options.recipe.clear();
    options.num_calibration_samples.reset();
    options.output = output;
    options.overwrite = true;
    options.resume = is_resumed_;
    const bool is_last = index + 1 == parts_.size();
    const bool asks_for_lora =
        options.lora_rank || options.lora_alpha || !options.lora_targets.empty();
    if (asks_for_lora && !is_last)
      fail("an adapter can be trained only in a recipe's last stage; leave out the --lora flags");
    options.full |= !asks_for_lora && !(is_last && starts_quantized(index));
    return options;
  }

  std::string training_settings() const {
    return Json(Json::Array{train::OptimizerSchedule(options_, 0).identity(),
                            Json::or_null(options_.steps), options_.full,
                            Json::or_null(options_.lora_rank), Json::or_null(options_.lora_alpha),
                            Json::array_of(options_.lora_targets), options_.teacher,
                            placement_.batch.value_or(1) * options_.grad_accum})
        .dump();
  }

  // Keeps only the suggestions that are compatible with the finished stages.
  static Plan with_resumable_suggestions(Plan plan) {
    std::erase_if(plan.suggestions, [](const Suggestion& suggestion) {
      return suggestion.flags.front() == "--quantize" ||
             suggestion.flags.front() == "--max-seq-length";
    });
    for (Suggestion& suggestion : plan.suggestions) suggestion.flags.emplace_back("--resume");
    return plan;
  }

  void compress(const ModelFiles& model, size_t index) const {
    const fs::path recipe = stage_folder(index).string() + ".json";
    if (is_leader()) write_file(recipe, parts_[index].document.dump());
    broadcast_from_leader("");
    const bool needs_data = parse_recipe(parts_[index].document, "").needs_data();
    CompressOptions options{.output = stage_folder(index),
                            .max_shard_size = options_.max_shard_size,
                            .overwrite = true,
                            .recipe = recipe,
                            .force = options_.force};
    if (needs_data) {
      options.dataset = options_.dataset;
      options.num_calibration_samples = options_.num_calibration_samples;
      options.max_seq_length = options_.max_seq_length;
      options.shuffle = options_.shuffle;
      options.seed = options_.seed;
      options.resume = is_resumed_;
    }
    model.compress(options, {.devices = placement_.devices,
                             .max_memory = placement_.max_memory,
                             .offload = placement_.offload,
                             .threads = placement_.threads});
  }

  /// Locks the output folder. Returns the report of `publish` if a killed run had already got that
  /// far.
  std::optional<Json> claim_output() {
    const bool writes_adapter_alone = parts_.size() == 1 && !training(0, {}).full;
    folder_.emplace(options_.output,
                    OutputFolder::Options{original_.source().folder(),
                                          options_.overwrite,
                                          options_.resume,
                                          writes_adapter_alone ? OutputFolder::Contents::adapter
                                                               : OutputFolder::Contents::model,
                                          {options_.recipe, options_.dataset},
                                          options_.teacher});
    const File data = File::open_to_read(options_.dataset);
    const ResumeState::Identity identity = {
        {"model", "another model", original_.weights_fingerprint()},
        {"recipe", "another recipe", document_},
        {"dataset", "another data set", hub::sha256_of(data, 0, data.size())},
        {"samples", "another --seed, order of rows, --max-seq-length or --num-calibration-samples",
         Json::Array{Json::or_null(options_.num_calibration_samples),
                     Json::or_null(options_.max_seq_length), options_.shuffle, options_.seed}}};
    const fs::path saved = folder_->work_directory() / OutputFolder::kStateFile;
    is_resumed_ = fs::exists(saved);
    if (is_resumed_) ResumeState(saved).check(identity);
    // The job holds the text of a format 1 state, so that its digest is the same in every release.
    Json::Object job = {{"format_version", 1}};
    for (const ResumeState::Field& field : identity) job.emplace_back(field.key, field.value);
    std::optional<Json> finished =
        folder_->begin(Json::Array{Json(job).dump(), training_settings(), options_.max_shard_size,
                                   static_cast<int>(options_.save_dtype)});
    if (!finished && !is_resumed_) folder_->save_state(ResumeState::document(identity).dump());
    return finished;
  }

  FinetuneReport run_parts(const FinetuneListener& listener) {
    work_directory_ = broadcast_from_leader(folder_ ? folder_->work_directory().string() : "");
    FinetuneReport report;
    for (size_t index = 0; index < parts_.size(); ++index) {
      const fs::path stage_path = stage_folder(index);
      const std::string settings = parts_[index].trains ? training_settings() : "";
      const bool is_done = is_leader() && is_published(stage_path);
      if (is_done && fs::exists(settings_file_of(stage_path)) &&
          read_file(settings_file_of(stage_path), limits::kConfigBytes) != settings) {
        fail(
            "--resume: stage {} was trained with other flags; pass --overwrite without --resume to "
            "start again",
            index + 1);
      }
      if (!broadcast_from_leader(is_done ? "done" : "").empty()) continue;
      if (is_leader()) write_file(settings_file_of(stage_path), settings);
      const ModelFiles model =
          index == 0 ? files_ : ModelFiles(stage_folder(index - 1), "", original_.reporter());
      if (parts_[index].trains) {
        report = model.finetune(training(index, stage_path), placement_, listener);
        if (!report.checkpoint.empty()) return report;
      } else {
        compress(model, index);
      }
    }
    if (is_leader()) report.adapter = publish();
    return report;
  }

  // An adapter goes into a folder of its own, inside the model that it is for.
  fs::path publish() {
    const size_t last = parts_.size() - 1;
    const bool has_adapter = fs::exists(stage_folder(last) / AdapterConfig::kFile);
    const std::string inner = has_adapter && last > 0 ? kAdapterFolder : "";
    OutputFolder::Result result{has_adapter ? Json(inner) : Json(), {{inner, stage_folder(last)}}};
    if (!inner.empty()) {
      const fs::path file = stage_folder(last) / AdapterConfig::kFile;
      Json config = Json::read(file, limits::kConfigBytes);
      config.set("base_model_name_or_path", options_.output.string());
      write_file(file, config.dump(2) + "\n");
      result.parts[""] = stage_folder(last - 1);
    }
    write_recipe(document_, options_.recipe, folder_->path());
    folder_->commit(result);
    return adapter_path(result.report);
  }

  const ModelFiles& files_;
  ModelFiles::State& original_;
  const FinetuneOptions& options_;
  const PlacementOptions& placement_;
  Json document_;
  std::vector<RecipePart> parts_;
  std::shared_ptr<Job::State> job_;
  std::optional<OutputFolder> folder_;
  fs::path work_directory_;
  bool is_resumed_ = false;
};

}  // namespace

FinetuneReport run_recipe(const ModelFiles& files, const FinetuneOptions& options,
                          const PlacementOptions& placement, const FinetuneListener& listener) {
  return RecipeRun(files, options, placement).run(listener);
}

}  // namespace shardfit
