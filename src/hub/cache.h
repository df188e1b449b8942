#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>

namespace shardfit::hub {

/// The sizes of all files of a commit.
using Listing = std::map<std::string, uint64_t>;

/// One repository's part of the cache, in huggingface_hub's layout. Its callers have checked every
/// name. Notes only save requests, so one that cannot be written or read is done without.
class Cache {
 public:
  Cache(std::filesystem::path root, const std::string& repo);

  std::filesystem::path snapshot(const std::string& commit) const;
  std::filesystem::path blob(const std::string& name) const;
  std::filesystem::path lock(const std::string& blob_name) const;
  /// Holds an empty file for each one that the commit lacks. What only `server` lacks lies apart,
  /// where it misleads neither huggingface_hub nor a later run against another server.
  std::filesystem::path absences(const std::string& commit, const std::string& server = "") const;

  /// The commit that `revision` last meant, if any of its files are here.
  std::optional<std::string> commit_of(const std::string& revision) const;
  void note_commit(const std::string& revision, const std::string& commit) const;
  static void note_absence(const std::filesystem::path& marker);
  /// As huggingface_hub's snapshot_download leaves it.
  std::optional<Listing> listing(const std::string& commit) const;

  /// Makes the folders that a download of `file` writes to.
  void prepare(const std::string& commit, const std::string& file) const;
  /// Shows a finished blob as `file` in the snapshot.
  void link(const std::string& commit, const std::string& file, const std::string& blob_name) const;

 private:
  std::filesystem::path root_;
  std::filesystem::path folder_;
};

/// Whether `path` is, or links to, a regular file.
bool is_file(const std::filesystem::path& path);

}  // namespace shardfit::hub
