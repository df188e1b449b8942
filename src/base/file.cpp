#include "base/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <random>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"
#include "shardfit/size.h"

namespace shardfit {
namespace {

template <typename Call>
ssize_t retry_on_eintr(Call call) {
  ssize_t result = 0;
  do {
    result = call();
  } while (result < 0 && errno == EINTR);
  return result;
}

int open_descriptor(const fs::path& path, int flags, const fs::path& shown, unsigned mode) {
  const int descriptor = ::open(path.c_str(), flags | O_CLOEXEC, mode);
  if (descriptor < 0) fail_on_file((flags & O_CREAT) != 0 ? "create" : "open", shown);
  return descriptor;
}

struct stat status_of(const File& file) {
  struct stat status {};
  if (::fstat(file.descriptor(), &status) != 0) fail_on_file("examine", file.path());
  return status;
}

/// Returns the group and other permissions that `file` lacks, or none if it is not a regular file.
fs::perms missing_permissions(const fs::path& file) {
  std::error_code absent;
  const fs::file_status status = fs::status(file, absent);
  if (!fs::is_regular_file(status)) return fs::perms::none;
  return ~status.permissions() & (fs::perms::group_all | fs::perms::others_all);
}

fs::path temporary_beside(const fs::path& target) {
  // The rename would replace a device or a pipe, not write to it.
  std::error_code unknown;
  const fs::file_status status = fs::status(target, unknown);
  if (fs::exists(status) && !fs::is_regular_file(status)) {
    fail("cannot write {}: it is not a regular file", printable(target.string()));
  }
  return target.parent_path() / fmt::format(".shardfit-{:08x}.tmp", std::random_device()());
}

}  // namespace

void fail_on_file(std::string_view action, const fs::path& path) {
  const int code = errno;
  const std::string message = fmt::format("cannot {} {}: {}", action, printable(path.string()),
                                          std::generic_category().message(code));
  if (code == ENOSPC || code == EDQUOT) {
    fail<IoError>("{}; free some disk space and run the command again", message);
  }
  for (const int wrong_path : {ENOENT, ENOTDIR, EISDIR, EACCES, ELOOP, ENAMETOOLONG}) {
    if (code == wrong_path) throw InputError(message);
  }
  throw IoError(message);
}

File::File(fs::path path, int flags, unsigned mode)
    : path_(std::move(path)), descriptor_(open_descriptor(path_, flags, path_, mode)) {}

File File::open_to_read(fs::path path) {
  File file(std::move(path), O_RDONLY);
  file.mtime_at_open_ = file.modification_time();
  return file;
}

File File::standard_input() {
  // Opening /dev/stdin would fail on a socket, and rewind a file.
  const fs::path name = "standard input";
  const int descriptor = ::fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0);
  if (descriptor < 0) fail_on_file("read", name);
  return {descriptor, name};
}

File File::duplicate() const {
  const int descriptor = ::fcntl(descriptor_, F_DUPFD_CLOEXEC, 0);
  if (descriptor < 0) fail_on_file("read", path_);
  File copy(descriptor, path_);
  copy.mtime_at_open_ = mtime_at_open_;
  return copy;
}

File::File(File&& other) noexcept
    : path_(std::move(other.path_)),
      descriptor_(std::exchange(other.descriptor_, -1)),
      mtime_at_open_(other.mtime_at_open_) {}

File& File::operator=(File&& other) noexcept {
  std::swap(path_, other.path_);
  std::swap(descriptor_, other.descriptor_);
  std::swap(mtime_at_open_, other.mtime_at_open_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

uint64_t File::size() const {
  return static_cast<uint64_t>(status_of(*this).st_size);
}

int64_t File::modification_time() const {
  const timespec time = status_of(*this).st_mtim;
  return static_cast<int64_t>(static_cast<uint64_t>(time.tv_sec) * 1'000'000'000 + time.tv_nsec);
}

void File::read_at(uint64_t offset, std::span<std::byte> target) const {
  while (!target.empty()) {
    const ssize_t count = retry_on_eintr([&] {
      return ::pread(descriptor_, target.data(), target.size(), static_cast<off_t>(offset));
    });
    if (count < 0) fail_on_file("read", path_);
    if (count == 0) {
      fail<IoError>("{} was truncated while in use: it ends before byte {}; restore the file",
                    printable(path_.string()), offset + target.size());
    }
    offset += count;
    target = target.subspan(count);
  }
  // A writer updates the time before the bytes, so this check has to follow the read.
  if (mtime_at_open_ && *mtime_at_open_ != modification_time()) {
    fail<IoError>("{} was modified while in use; start again to read the new file",
                  printable(path_.string()));
  }
}

size_t File::read_some(std::span<char> target) {
  const ssize_t count =
      retry_on_eintr([&] { return ::read(descriptor_, target.data(), target.size()); });
  if (count < 0) fail_on_file("read", path_);
  return count;
}

void File::read_ahead(uint64_t offset, uint64_t bytes) const {
  // The kernel cuts one request down to the disk's read-ahead window, 128 KiB by default.
  constexpr uint64_t kWindow = 128 * kKiB;
  for (uint64_t done = 0; done < bytes; done += kWindow) {
    ::posix_fadvise(descriptor_, static_cast<off_t>(offset + done),
                    static_cast<off_t>(std::min(kWindow, bytes - done)), POSIX_FADV_WILLNEED);
  }
}

void File::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count =
        retry_on_eintr([&] { return ::write(descriptor_, bytes.data(), bytes.size()); });
    if (count < 0) fail_on_file("write", path_);
    bytes.remove_prefix(count);
  }
}

void File::sync() {
  if (::fsync(descriptor_) != 0) fail_on_file("write", path_);
}

void restrict_permissions(const fs::path& file, const fs::path& original) {
  // Errors are ignored, because a file system without permissions has none to restrict.
  std::error_code ignored;
  fs::permissions(file, missing_permissions(original), fs::perm_options::remove, ignored);
}

AtomicFile::AtomicFile(const fs::path& target)
    : temporary_path_(temporary_beside(target)),
      temporary_(open_descriptor(temporary_path_, O_WRONLY | O_CREAT | O_EXCL, target,
                                 0666 & ~static_cast<unsigned>(missing_permissions(target))),
                 target) {}

AtomicFile::~AtomicFile() {
  if (!committed_) ::unlink(temporary_path_.c_str());
}

void AtomicFile::commit() {
  temporary_.sync();
  const fs::path& target = temporary_.path();
  if (::rename(temporary_path_.c_str(), target.c_str()) != 0) fail_on_file("write", target);
  committed_ = true;
}

void check_not_lfs_pointer(std::string_view start, std::string_view where) {
  if (!start.starts_with("version https://git-lfs")) return;
  fail("{} is a Git LFS pointer, not the file itself; run `git lfs pull`", where);
}

std::string read_file(const fs::path& path, uint64_t limit) {
  File file = File::open_to_read(path);
  const auto check = [&](uint64_t size) {
    if (size <= limit) return;
    fail("{} is larger than the limit of {}", printable(path.string()), format_size(limit));
  };
  check(file.size());
  // Pipes and files under /proc report no size, so read until the end comes.
  std::string bytes(file.size() + 4 * kKiB, '\0');
  size_t filled = 0;
  while (const size_t count = file.read_some(std::span(bytes).subspan(filled))) {
    filled += count;
    check(filled);
    if (filled == bytes.size()) bytes.resize(2 * filled);
  }
  bytes.resize(filled);
  check_not_lfs_pointer(bytes, printable(path.string()));
  return bytes;
}

void write_file(const fs::path& path, std::string_view bytes) {
  AtomicFile file(path);
  file.write(bytes);
  file.commit();
}

}  // namespace shardfit
