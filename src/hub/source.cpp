#include "hub/source.h"

#include <sys/stat.h>

#include <algorithm>
#include <cerrno>

#include "base/error.h"
#include "base/file.h"
#include "base/strings.h"
#include "hub/names.h"
#include "shardfit/size.h"

namespace shardfit::hub {

std::optional<uint64_t> Source::size(const std::string& file) {
  check_file_name(file, folder_.string());
  const fs::path path = folder_ / file;
  struct stat status {};
  if (::stat(path.c_str(), &status) != 0) {
    if (errno != ENOENT && errno != ENOTDIR) fail_on_file("examine", path);
    if (::lstat(path.c_str(), &status) != 0) return std::nullopt;
    // While `FolderSwap` replaces a model, a file that only one version has is a dangling link.
    std::error_code unreadable;
    if (fs::read_symlink(path, unreadable).string().find(".shardfit-partial/") != std::string::npos)
      return std::nullopt;
    fail("{} is a broken link; copy the model again, following links (cp -L)",
         printable(path.string()));
  }
  // Opening a pipe would hang, and a device has no end.
  if (!S_ISREG(status.st_mode)) {
    fail("{} is not a regular file; replace it with the model's file", printable(path.string()));
  }
  return status.st_size;
}

std::optional<fs::path> Source::fetch(const std::string& file, uint64_t limit) {
  const std::optional<uint64_t> bytes = Source::size(file);
  if (!bytes) return std::nullopt;
  fs::path path = folder_ / file;
  check_size_limit(path.string(), *bytes, limit);
  return path;
}

std::string Source::read(const std::string& file, uint64_t offset, uint64_t bytes) {
  const std::optional<uint64_t> total = Source::size(file);
  if (!total)
    fail("{} has no {}: {}", printable(folder_.string()), quote(file), Source::missing_file_hint());
  std::string text(std::min(bytes, *total - std::min(offset, *total)), '\0');
  File::open_to_read(folder_ / file).read_at(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

std::string Source::missing_file_hint() const {
  return "check that this is the model's own folder, and that its copy is complete";
}

void check_file_name(std::string_view file, std::string_view where) {
  if (is_safe_relative_path(file)) return;
  fail(
      "{}: the file name {} could lead outside the model's folder; it must be a plain relative "
      "path, without '..'",
      printable(where), quote(file));
}

void check_size_limit(std::string_view file, uint64_t size, uint64_t limit) {
  if (size <= limit) return;
  fail("{} is larger than the limit of {}: it has {} bytes", printable(file), format_size(limit),
       size);
}

}  // namespace shardfit::hub
