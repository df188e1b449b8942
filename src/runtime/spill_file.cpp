#include "runtime/spill_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <random>

#include "base/error.h"
#include "base/strings.h"
#include "shardfit/size.h"

namespace shardfit {
namespace {

constexpr const char* kFolderVariable = "SHARDFIT_SPILL_DIR";

// A file on tmpfs or ramfs would escape the memory budget that sent the weights to disk.
bool is_writable_disk(const fs::path& folder) {
  struct statfs system {};
  return ::statfs(folder.c_str(), &system) == 0 && system.f_type != TMPFS_MAGIC &&
         system.f_type != RAMFS_MAGIC && ::access(folder.c_str(), W_OK | X_OK) == 0;
}

File open_unnamed(const fs::path& folder) {
  constexpr unsigned kPrivate = 0600;
  try {
    return {folder, O_RDWR | O_TMPFILE | O_EXCL, kPrivate};
  } catch (const IoError&) {
    // NFS has no O_TMPFILE.
    File file(folder / fmt::format("shardfit-spill-{:08x}", std::random_device()()),
              O_RDWR | O_CREAT | O_EXCL, kPrivate);
    fs::remove(file.path());
    return file;
  }
}

}  // namespace

fs::path spill_folder() {
  if (const auto given = environment(kFolderVariable)) {
    if (is_writable_disk(*given)) return *given;
    fail("{} is {}, which is not a writable folder on a disk", kFolderVariable, quote(*given));
  }
  const fs::path cache =
      environment("XDG_CACHE_HOME").value_or(environment("HOME").value_or("") + "/.cache");
  for (const fs::path& folder : {cache, cache.parent_path(), fs::path("/var/tmp")}) {
    if (is_writable_disk(folder)) return folder;
  }
  fail<IoError>("what does not fit in memory needs a folder on a disk; name one in {}",
                kFolderVariable);
}

File open_spill_file(uint64_t bytes) {
  const fs::path folder = spill_folder();
  File file = open_unnamed(folder);
  if (const uint64_t room = fs::space(folder).available; room < bytes) {
    fail<IoError>(
        "what does not fit in memory needs {} in {}, where {} is free; name another folder in {}",
        format_size(bytes), printable(folder.string()), format_size(room), kFolderVariable);
  }
  return file;
}

void write_at(File& file, uint64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count =
        ::pwrite(file.descriptor(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0 && errno != EINTR) fail_on_file("write", file.path());
    offset += std::max<ssize_t>(count, 0);
    bytes = bytes.subspan(std::max<ssize_t>(count, 0));
  }
}

}  // namespace shardfit
