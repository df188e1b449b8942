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

train::AdaptedModel with_adapter_graph(ModelFiles::State& files, const AdapterFiles& adapter,
                                       const Reporter& reporter) {
  train::AdaptedModel adapted{files.unfused_graph()};
  adapted.lora_pairs = add_adapter(adapted.model, adapter, reporter);
  return adapted;
}

void use_recorded_base(train::AdaptedModel& adapted, const AdapterFiles& adapter,
                       const MergeOptions& options, const std::string& model) {
  if (adapter.base.digest.empty() ||
      train::restore_base(adapted.model, adapted.lora_pairs, adapter.base, adapted.shards) ||
      options.force)
    return;
  const std::string flags = adapter.base.flags();
  fail(
      "the adapter was trained on {}{}, and the weights of {} differ from those; merge it into "
      "that model, or pass --force",
      quote(adapter.config.field("base_model_name_or_path").string_or("another model")),
      flags.empty() ? "" : " with " + flags, quote(model));
}

/// The merged model must tokenize, and end its answers, as the adapter was trained to.
void add_adapter_settings(ModelFiles::State& files, const std::string& name,
                          const AdapterFiles& adapter, const fs::path& folder) {
  copy_adapter_side_files(*adapter.source, folder);
  train::add_end_tokens(folder, adapter.base.end_tokens);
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
  train::AdaptedModel original = with_adapter_graph(*state_, adapter, state_->once_reporter());
  const bool was_local = state_->checkpoint().is_local();
  const fs::path& adapter_file = adapter.file->path();
  OutputFolder output(options.output, {.source = state_->source().folder(),
                                       .overwrite = options.overwrite,
                                       .resume = options.resume,
                                       .inputs = {adapter_file, adapter_file.parent_path() /
                                                                    AdapterConfig::kFile}});
  if (output.begin(merge_job(*state_, adapter, options))) return;

  // The graph is exact only once the weights are local.
  if (!was_local) original = with_adapter_graph(*state_, adapter, {});
  original.shards = state_->fetch_weights();
  original.shards.push_back(adapter.file->duplicate());
  use_recorded_base(original, adapter, options, state_->name());
  const fs::path dense = options.scheme.empty() ? output.path() : output.work_directory() / "dense";
  fs::create_directories(dense);
  train::merge(state_->source(), original, adapter, options, dense, state_->reporter());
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
    State files(quantized_folder, "", {});
    // The adapter only locates the merged weights here, so its own file is not needed.
    train::AdaptedModel quantized = with_adapter_graph(files, adapter, {});
    quantized.shards = files.fetch_weights();
    train::check_survives_rounding(original, quantized, options.scheme);
  }
  output.commit({.parts = {{"", quantized_folder}}});
}

}  // namespace shardfit
