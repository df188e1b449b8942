#include "hub/cache.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"
#include "base/limits.h"
#include "base/strings.h"
#include "hub/http.h"
#include "hub/names.h"

namespace shardfit::hub {
namespace {

std::string repo_folder_name(const std::string& repo) {
  std::string name = "models";
  for (const std::string_view part : split(repo, '/')) name += fmt::format("--{}", part);
  return name;
}

std::string read_ref(const fs::path& path) {
  try {
    return is_file(path) ? std::string(trim(read_file(path, kKiB))) : "";
  } catch (const Error&) {
    return "";
  }
}

}  // namespace

Cache::Cache(fs::path root, const std::string& repo)
    : root_(std::move(root)), folder_(root_ / repo_folder_name(repo)) {}

fs::path Cache::snapshot_path(const std::string& commit) const {
  return folder_ / "snapshots" / commit;
}

fs::path Cache::blob_path(const std::string& name) const {
  return folder_ / "blobs" / name;
}

fs::path Cache::lock_path(const std::string& blob_name) const {
  return root_ / ".locks" / folder_.filename() / (blob_name + ".lock");
}

fs::path Cache::no_exist_folder(const std::string& commit, const std::string& server) const {
  return folder_ / ".no_exist" / (server.empty() ? commit : commit + "@" + url_escape(server));
}

std::optional<std::string> Cache::cached_commit(const std::string& revision) const {
  std::string commit = is_hash(revision) ? revision : read_ref(folder_ / "refs" / revision);
  std::error_code missing;
  if (!is_hash(commit) || fs::is_empty(snapshot_path(commit), missing) || missing)
    return std::nullopt;
  return commit;
}

void Cache::save_ref(const std::string& revision, const std::string& commit) const {
  // huggingface_hub treats a ref without a snapshot as a corrupt cache.
  std::error_code failed;
  fs::create_directories(snapshot_path(commit), failed);
  const fs::path ref = folder_ / "refs" / revision;
  if (failed || revision == commit || read_ref(ref) == commit) return;
  fs::create_directories(ref.parent_path(), failed);
  try {
    write_file(ref, commit);
  } catch (const Error&) {
    // The cache may be read-only.
  }
}

void Cache::mark_missing(const fs::path& marker) {
  std::error_code ignored;
  fs::create_directories(marker.parent_path(), ignored);
  const int descriptor = ::open(marker.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor >= 0) ::close(descriptor);
}

std::optional<FileSizes> Cache::cached_file_sizes(const std::string& commit) const {
  const fs::path path = folder_ / "trees" / (commit + ".json");
  if (!is_file(path)) return std::nullopt;
  try {
    const Json json = Json::read(path, limits::kIndexBytes);
    const JsonField tree(json, path.string());
    tree["format_version"].integer(1, 1);
    FileSizes sizes;
    for (const auto& [file, entry] : tree["files"].members()) {
      sizes[file] = entry[entry["lfs_size"].given() ? "lfs_size" : "size"].integer(0, INT64_MAX);
    }
    return sizes;
  } catch (const Error&) {
    return std::nullopt;
  }
}

void Cache::create_folders(const std::string& commit, const std::string& file) const {
  for (const fs::path& folder : {folder_ / "blobs", (snapshot_path(commit) / file).parent_path()}) {
    std::error_code error;
    fs::create_directories(folder, error);
    if (!error && ::access(folder.c_str(), W_OK) != 0) error = {errno, std::generic_category()};
    if (error) {
      fail<IoError>(
          "cannot download {} into {}: {}; set HF_HUB_CACHE to a writable folder with "
          "room, or HF_HUB_OFFLINE=1 to use only what is cached",
          quote(file), printable(folder.string()), error.message());
    }
  }
}

void Cache::link_snapshot_file(const std::string& commit, const std::string& file,
                               const std::string& blob_name) const {
  const fs::path pointer = snapshot_path(commit) / file;
  if (is_file(pointer)) return;
  ::unlink(pointer.c_str());  // Removes a link whose blob was deleted.
  const fs::path target = blob_path(blob_name).lexically_relative(pointer.parent_path());
  if (::symlink(target.c_str(), pointer.c_str()) == 0 || errno == EEXIST) return;
  const bool has_no_links = errno == EPERM || errno == ENOSYS || errno == EOPNOTSUPP;
  if (!has_no_links || ::rename(blob_path(blob_name).c_str(), pointer.c_str()) != 0) {
    fail_on_file("create", pointer);
  }
}

bool is_file(const fs::path& path) {
  std::error_code missing;
  return fs::is_regular_file(path, missing);
}

}  // namespace shardfit::hub
