// Decides what a job may do to the files that its output folder already holds.
#pragma once

#include <string>
#include <vector>

#include "checkpoint/folder_swap.h"

namespace shardfit {

/// The files of a folder and its subfolders, by relative name. Hidden ones and training
/// checkpoints are left out.
std::vector<std::string> result_files(const fs::path& folder);

struct OutputTarget {
  fs::path folder;
  std::string config;  ///< `config.json` for a model, `adapter_config.json` for an adapter.
  std::vector<fs::path> inputs;  ///< Files that the job reads, which are never removed or replaced.

  /// Refuses a folder that no flag makes fit: one that holds `source`, or the other kind of result.
  void check(const fs::path& source) const;
  bool is_empty() const;
  /// Whether it holds the config or the weights of a model or an adapter.
  bool holds_result() const;

  /// The swap that puts `files` of `stage` here. The old result goes, and the user's files stay.
  /// Without `overwrite`, it is an InputError if any file would have to go.
  FolderSwap swap_for(const fs::path& stage, const std::vector<std::string>& files,
                      bool overwrite) const;
};

}  // namespace shardfit
