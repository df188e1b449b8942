// Replaces several files of a folder so that a reader sees all the old ones or all the new ones.
#pragma once

#include <string>
#include <vector>

#include "base/file.h"

namespace shardfit {

/// Names are relative to both folders, and may lie in a subfolder.
struct FolderSwap {
  /// `run` uses this folder of the stage.
  static constexpr const char* kLinks = ".links";

  fs::path stage;
  fs::path target;
  std::vector<std::string> fresh;    ///< These files move from the stage to the target.
  std::vector<std::string> retired;  ///< These files of the target are removed.
  std::string config;                ///< Loaders see no model without this one of `fresh`.

  /// No other file of the target is touched. After a kill or an error, another call finishes it.
  void run() const;
};

/// Each throws an error that names the path.
void move_path(const fs::path& from, const fs::path& to);
void erase_path(const fs::path& path);
void make_folders(const fs::path& folder);
/// Makes the names in a folder durable, where the file system can.
void sync_folder(const fs::path& folder);

}  // namespace shardfit
