// The on-disk model cache, in the layout of huggingface_hub: blobs, snapshots, refs and locks.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>

namespace shardfit::hub {

/// The size in bytes of every file of a commit, by file name.
using FileSizes = std::map<std::string, uint64_t>;

/// One repository's folder in the cache. Callers must validate every name first. Refs, `.no_exist`
/// markers and tree listings exist only to avoid HTTP requests, so a failure to read or write them
/// is ignored.
class Cache {
 public:
  Cache(std::filesystem::path root, const std::string& repo);

  std::filesystem::path snapshot_path(const std::string& commit) const;
  std::filesystem::path blob_path(const std::string& name) const;
  std::filesystem::path lock_path(const std::string& blob_name) const;
  /// Returns the folder that holds an empty marker for each file that the commit lacks. With
  /// `server`, returns a separate folder for files that are missing from that server but may exist
  /// in the repository. The separate folder keeps those markers from misleading huggingface_hub or
  /// a run against another server.
  std::filesystem::path no_exist_folder(const std::string& commit,
                                        const std::string& server = "") const;

  /// Returns the commit that `revision` last resolved to, if its snapshot is not empty.
  std::optional<std::string> cached_commit(const std::string& revision) const;
  void save_ref(const std::string& revision, const std::string& commit) const;
  static void mark_missing(const std::filesystem::path& marker);
  /// Reads the tree listing that huggingface_hub's `snapshot_download` saves, if there is one.
  std::optional<FileSizes> cached_file_sizes(const std::string& commit) const;

  /// Creates the folders that a download of `file` writes to, and checks that they are writable.
  void create_folders(const std::string& commit, const std::string& file) const;
  /// Symlinks a finished blob into the snapshot as `file`. On a file system without symlinks, moves
  /// the blob instead.
  void link_snapshot_file(const std::string& commit, const std::string& file,
                          const std::string& blob_name) const;

 private:
  std::filesystem::path root_;
  std::filesystem::path folder_;
};

/// Whether `path` is, or links to, a regular file.
bool is_file(const std::filesystem::path& path);

}  // namespace shardfit::hub
