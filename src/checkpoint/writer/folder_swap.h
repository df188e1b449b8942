// Replaces several files of a folder atomically: a reader sees either all old or all new files.
#pragma once

#include <string>
#include <vector>

#include "base/file.h"

namespace shardfit {

/// File names are relative to both folders, and may include a subfolder.
struct FolderSwap {
  /// Subfolder of the staging directory where `run` keeps its links.
  static constexpr const char* kLinksFolder = ".links";

  fs::path staging_dir;
  fs::path target;
  /// Files that move from the staging directory to the target.
  std::vector<std::string> new_files;
  std::vector<std::string> removed_files;  ///< Files to remove from the target.
  /// The config file among `new_files`. It moves last, because loaders see no model without it.
  std::string config;

  /// Performs the swap, and touches no other file of the target. After a kill or an error, another
  /// call finishes the swap.
  void run() const;
};

// These three functions throw an error that names the path.
void move_path(const fs::path& from, const fs::path& to);
void erase_path(const fs::path& path);
void make_folders(const fs::path& folder);
/// Flushes a folder's entries to the disk, if the file system supports that.
void sync_folder(const fs::path& folder);

}  // namespace shardfit
