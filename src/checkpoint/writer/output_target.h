// Decides what a job may do to the files that its output folder already holds.
#pragma once

#include <string>
#include <vector>

#include "checkpoint/writer/folder_swap.h"

namespace shardfit {

/// Lists the files of a folder and its subfolders, by relative name. Hidden files and training
/// checkpoints are left out.
std::vector<std::string> result_files(const fs::path& folder);

struct OutputTarget {
  fs::path folder;
  std::string config;  ///< `config.json`, or `adapter_config.json` for an adapter.
  /// Files that the job reads. They are never removed or replaced.
  std::vector<fs::path> inputs;

  /// Throws if the output folder holds the input model, `source`. Also throws if a model would
  /// replace an adapter, or an adapter would replace a model. No flag overrides this check.
  void check(const fs::path& source) const;
  bool is_empty() const;
  /// Whether the folder holds the config or the weights of a model or an adapter.
  bool holds_result() const;

  /// Returns the swap that moves `files` from `staging_dir` into the folder. The swap removes the
  /// old result and keeps the user's files. Throws InputError if a file would be removed or
  /// replaced and `overwrite` is false.
  FolderSwap plan_swap(const fs::path& staging_dir, const std::vector<std::string>& files,
                       bool overwrite) const;
};

}  // namespace shardfit
