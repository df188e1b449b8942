#include "checkpoint/writer/folder_swap.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

#include "base/error.h"

// No system call renames several files at once, and exchanging the folder would fail on a mount
// point or NFS, and would have to move the user's own files. So each name first becomes a symbolic
// link through `current`, which points at the old files. One rename then points `current` at the
// new files, and they take the links' places one by one.
namespace shardfit {
namespace {

void check_error_code(const std::error_code& error, std::string_view action, const fs::path& path) {
  if (!error) return;
  errno = error.value();
  fail_on_file(action, path);
}

/// Links `name` to `file`. Returns false if the file system does not support such links.
bool link_file(const fs::path& file, const fs::path& name) {
  make_folders(name.parent_path());
  if (fs::exists(fs::symlink_status(name))) erase_path(name);
  if (!fs::exists(file)) return true;
  const int result = fs::is_symlink(file) ? ::symlink(fs::canonical(file).c_str(), name.c_str())
                                          : ::link(file.c_str(), name.c_str());
  return result == 0;
}

/// Atomically replaces `path` with a symbolic link. Returns false if the file system has none.
bool replace_with_symlink(const fs::path& link_target, const fs::path& path,
                          const fs::path& links) {
  const fs::path next = links / "next";
  if (fs::is_symlink(next)) erase_path(next);
  if (::symlink(link_target.c_str(), next.c_str()) != 0) return false;
  move_path(next, path);
  return true;
}

bool switch_links(const FolderSwap& swap) {
  const fs::path links = swap.staging_dir / FolderSwap::kLinksFolder;
  const fs::path current = links / "current";
  std::error_code no_link;
  if (fs::read_symlink(current, no_link) == "new") return true;
  make_folders(links);
  if (!replace_with_symlink("old", current, links)) return false;
  for (const std::string& name : swap.new_files) {
    if (!link_file(swap.staging_dir / name, links / "new" / name)) return false;
  }
  for (const auto* names : {&swap.new_files, &swap.removed_files}) {
    for (const std::string& name : *names) {
      const fs::path path = swap.target / name;
      const fs::path link_target = fs::relative(links, path.parent_path()) / "current" / name;
      if (fs::read_symlink(path, no_link) == link_target) continue;
      if (!link_file(path, links / "old" / name) || !replace_with_symlink(link_target, path, links))
        return false;
    }
  }
  sync_folder(swap.target);
  if (!replace_with_symlink("new", current, links)) return false;
  sync_folder(links);
  return true;
}

}  // namespace

void FolderSwap::run() const {
  if (!fs::exists(staging_dir / config)) return;  // The config moves last, so the swap is complete.
  for (const std::string& name : new_files) make_folders((target / name).parent_path());
  // Without links, the folder holds no model for a moment rather than a mix of two.
  if (fs::exists(target / config) && !switch_links(*this)) erase_path(target / config);
  for (const std::string& name : removed_files) {
    const fs::path path = target / name;
    if (::unlink(path.c_str()) != 0 && errno != ENOENT) fail_on_file("remove", path);
    // Removes the subfolder only if it is empty.
    if (path.parent_path() != target) ::rmdir(path.parent_path().c_str());
  }
  for (const std::string& name : new_files) {
    if (name == config || !fs::exists(staging_dir / name)) continue;
    make_folders((target / name).parent_path());
    move_path(staging_dir / name, target / name);
  }
  move_path(staging_dir / config, target / config);
  sync_folder(target);
}

void move_path(const fs::path& from, const fs::path& to) {
  if (::rename(from.c_str(), to.c_str()) != 0) fail_on_file("write", to);
}

void erase_path(const fs::path& path) {
  std::error_code error;
  fs::remove_all(path, error);
  check_error_code(error, "remove", path);
}

void make_folders(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  check_error_code(error, "create", folder);
}

void sync_folder(const fs::path& folder) {
  try {
    File(folder, O_RDONLY | O_DIRECTORY).sync();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace shardfit
