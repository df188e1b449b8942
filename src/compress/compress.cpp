#include "compress/compress.h"

#include <algorithm>
#include <iterator>

#include "checkpoint/side_files.h"
#include "compress/compatibility.h"

namespace shardfit {

std::vector<std::string> announce_warnings(const AnyModel& model, const Method& method,
                                           const Selection& selection, const Reporter& reporter) {
  std::vector<std::string> warnings =
      warnings_for(model, !method.options().quantize_head.empty(), selection);
  if (const auto& recipe = method.recipe())
    std::ranges::move(recipe->warnings(selection), std::back_inserter(warnings));
  for (const std::string& warning : warnings) reporter.warn(warning);
  return warnings;
}

void add_side_files(const AnyModel& model, const Method& method, const OutputFolder& folder) {
  copy_side_files(model, folder);
  // JSON is YAML too.
  if (const auto& recipe = method.recipe()) {
    write_file(folder.path() / kRecipeFile, recipe->document.dump(2) + "\n");
  }
}

CompressReport round_model(const AnyModel& model, const Method& method, const Selection& selection,
                           int threads, const Reporter& reporter) {
  // All that can be refused is, before the weights are downloaded.
  const CompressOptions& options = method.options();
  ModelWriter writer(model, selection, options.max_shard_size);
  OutputFolder folder(options.output, {model.source().folder(), options.overwrite});
  writer.open(folder.path());
  std::vector<std::string> warnings = announce_warnings(model, method, selection, reporter);
  add_side_files(model, method, folder);
  CompressReport report = writer.finish(model.checkpoint().fetch(), threads, {}, reporter);
  folder.commit();
  report.warnings = std::move(warnings);
  return report;
}

}  // namespace shardfit
