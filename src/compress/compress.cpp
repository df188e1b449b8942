#include "compress/compress.h"

#include <algorithm>
#include <iterator>

#include "checkpoint/writer/side_files.h"
#include "compress/output/compatibility.h"
#include "compress/output/report_json.h"

namespace shardfit {

std::vector<std::string> report_warnings(const ModelSource& model, const CompressionSpec& spec,
                                         const WeightSelection& selection,
                                         const Reporter& reporter) {
  std::vector<std::string> warnings =
      warnings_for(model, !spec.options().quantize_head.empty(), selection);
  if (const auto& recipe = spec.recipe())
    std::ranges::move(recipe->warnings(selection), std::back_inserter(warnings));
  for (const std::string& warning : warnings) reporter.warn(warning);
  return warnings;
}

OutputFolder::Options output_options_for(const ModelSource& model, const CompressOptions& options) {
  return {.source = model.folder(),
          .overwrite = options.overwrite,
          .resume = options.resume,
          .inputs = {options.recipe, options.dataset}};
}

// The recipe is written as JSON, which is valid YAML.
void write_recipe(const Json& document, const fs::path& origin, const fs::path& folder) {
  write_file(folder / kRecipeFile, document.dump(2) + "\n");
  restrict_permissions(folder / kRecipeFile, origin);
}

void add_side_files(const ModelSource& model, const CompressionSpec& spec,
                    const OutputFolder& folder) {
  copy_side_files(model, folder.path());
  if (const auto& recipe = spec.recipe())
    write_recipe(recipe->document, spec.options().recipe, folder.path());
}

CompressReport compress_rtn(const ModelSource& model, const CompressionSpec& spec,
                            const WeightSelection& selection, int threads,
                            const Reporter& reporter) {
  // Every check that can fail without the weights runs before they are downloaded.
  const CompressOptions& options = spec.options();
  CompressedWriter writer(model, selection, options.max_shard_size);
  OutputFolder folder(options.output, output_options_for(model, options));
  writer.open(folder.path());
  std::vector<std::string> warnings = report_warnings(model, spec, selection, reporter);
  add_side_files(model, spec, folder);
  const std::vector<File> shards = model.checkpoint().fetch();
  const Json job =
      Json::Array{model.config().json(), model.checkpoint().sample_digest(shards), spec.identity()};
  if (const std::optional<Json> finished = folder.begin(job)) return report_from(*finished);
  CompressReport report = writer.finish(shards, threads, {}, reporter);
  report.warnings = std::move(warnings);
  folder.commit({report_fields(report)});
  return report;
}

}  // namespace shardfit
