#include "train/merge.h"

#include "api/files_state.h"
#include "base/error.h"

namespace shardfit {

void ModelFiles::merge(const MergeOptions& options, std::optional<int> threads) const {
  if (options.adapter.empty()) fail("give --adapter DIR to merge");
  if (options.max_shard_size == 0) fail("--max-shard-size must be above 0");
  if (options.scheme.empty() && options.group_size) fail("--group-size needs --scheme");
  if (!options.scheme.empty())
    find_scheme(options.scheme, options.group_size.value_or(0), "--scheme");
  const AdapterFiles adapter = state_->open_adapter(options.adapter);
  Description model = state_->unfused();
  add_adapter(model, adapter, state_->once());  // A refusal should come before a download.
  const OutputFolder::Claim claim{state_->source().folder(), options.overwrite};
  OutputFolder output(options.output, claim);
  state_->fetch_weights();
  model = state_->unfused();
  const std::vector<LowRank> pairs = add_adapter(model, adapter, state_->once());
  const AnyModel files(state_->shared_source(), {});
  const auto merge_into = [&](OutputFolder& folder) {
    train::merge(files, model, pairs, options, folder, state_->reporter());
    folder.commit();
  };
  if (options.scheme.empty()) return merge_into(output);

  const fs::path dense = output.workshop() / "dense";
  const fs::path rounded = output.workshop() / "rounded";
  OutputFolder merged(dense, claim);
  merge_into(merged);
  ModelFiles(dense, "", state_->reporter())
      .compress({.output = rounded,
                 .scheme = options.scheme,
                 .group_size = options.group_size,
                 .max_shard_size = options.max_shard_size},
                {.threads = threads});
  output.adopt(rounded);
  output.commit();
}

}  // namespace shardfit
