// Implements `ModelFiles::merge`, which folds a LoRA adapter into its base model.

#include "train/output/merge.h"

#include "api/files_state.h"
#include "base/error.h"
#include "base/strings.h"
#include "checkpoint/writer/output_folder.h"
#include "checkpoint/writer/side_files.h"
#include "hub/checksum.h"
#include "train/output/adapter_base.h"
#include "train/output/end_tokens.h"

namespace shardfit {
namespace {

/// A model with an adapter, and its open files.
struct OpenAdapted {
  OpenAdapted(ModelFiles::State& files, const std::string& name)
      : adapter(files.open_adapter(name)),
        shards(files.fetch_weights()),
        model(files.unfused_graph()),
        pairs(add_adapter(model, adapter, {})) {
    shards.push_back(adapter.file->duplicate());
  }

  train::AdaptedModel view() const { return {model, pairs, shards}; }

  AdapterFiles adapter;
  std::vector<File> shards;
  Graph model;
  std::vector<LoraPair> pairs;
};

void check_adapter(ModelFiles::State& files, const AdapterFiles& adapter) {
  Graph model = files.unfused_graph();
  add_adapter(model, adapter, files.once_reporter());
}

void use_recorded_base(OpenAdapted& open, const MergeOptions& options, const std::string& model) {
  const std::optional<AdapterBaseModel> base = open.adapter.base();
  if (!base || train::restore_base(open.model, open.pairs, *base, open.shards) || options.force)
    return;
  const std::string flags = base->flags();
  fail(
      "the adapter was trained on {}{}, and the weights of {} differ from those; merge it into "
      "that model, or pass --force",
      quote(open.adapter.config.field("base_model_name_or_path").string_or("another model")),
      flags.empty() ? "" : " with " + flags, quote(model));
}

/// The merged model must tokenize, and end its answers, as the adapter was trained to.
void add_adapter_settings(ModelFiles::State& files, const std::string& name,
                          const AdapterFiles& adapter, const fs::path& folder) {
  copy_adapter_side_files(*hub::open_source(name, "", files.once_reporter()), folder);
  if (const auto base = adapter.base()) train::add_end_tokens(folder, base->end_tokens);
  if (text::PromptEncoder& own = files.encoder(name); &own != &files.encoder())
    train::add_end_tokens(folder, own.stop_tokens());
}

Json merge_job(ModelFiles::State& files, const AdapterFiles& adapter, const MergeOptions& options) {
  return Json::Array{
      files.weights_fingerprint(),         hub::sha256_of(*adapter.file, 0, adapter.file->size()),
      adapter.config.document(),           ascii_lower(options.scheme),
      Json::or_null(options.group_size),   options.max_shard_size,
      static_cast<int>(options.save_dtype)};
}

}  // namespace

void ModelFiles::merge(const MergeOptions& options, std::optional<int> threads) const {
  if (options.adapter.empty()) fail("give --adapter DIR to merge");
  if (options.max_shard_size == 0) fail("--max-shard-size must be above 0");
  if (options.scheme.empty() && options.group_size) fail("--group-size needs --scheme");
  if (!options.scheme.empty())
    find_scheme(options.scheme, options.group_size.value_or(0), "--scheme");
  // Report a bad adapter before downloading the weights.
  const AdapterFiles adapter = state_->open_adapter(options.adapter);
  check_adapter(*state_, adapter);
  const fs::path& adapter_file = adapter.file->path();
  OutputFolder output(options.output, {.source = state_->source().folder(),
                                       .overwrite = options.overwrite,
                                       .resume = options.resume,
                                       .inputs = {adapter_file, adapter_file.parent_path() /
                                                                    AdapterConfig::kFile}});
  if (output.begin(merge_job(*state_, adapter, options))) return;

  OpenAdapted original(*state_, options.adapter);
  use_recorded_base(original, options, state_->name());
  const fs::path dense = options.scheme.empty() ? output.path() : output.work_directory() / "dense";
  fs::create_directories(dense);
  train::merge(ModelSource(state_->shared_source(), {}), original.view(), original.adapter, options,
               dense, state_->reporter());
  add_adapter_settings(*state_, options.adapter, adapter, dense);
  if (options.scheme.empty()) return output.commit({});

  const fs::path quantized_folder = output.work_directory() / "rounded";
  ModelFiles(dense, "", state_->reporter())
      .compress({.output = quantized_folder,
                 .scheme = options.scheme,
                 .group_size = options.group_size,
                 .max_shard_size = options.max_shard_size,
                 .force = options.force},
                {.threads = threads});
  if (!options.force) {
    State quantized(quantized_folder, "", {});
    train::check_survives_rounding(original.view(), OpenAdapted(quantized, options.adapter).view(),
                                   options.scheme);
  }
  output.commit({.parts = {{"", quantized_folder}}});
}

}  // namespace shardfit
