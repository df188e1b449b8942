// POSIX file I/O with errors that name the path, and atomic replacement of files.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "base/remove_on_signal.h"

namespace shardfit {

namespace fs = std::filesystem;

/// Throws an error for the current `errno`: InputError if the user gave a wrong path, and IoError
/// otherwise.
[[noreturn]] void fail_on_file(std::string_view action, const fs::path& path);

/// An open file. Every error names the path. Many threads may call `read_at` at once.
class File {
 public:
  /// `flags` and `mode` are passed to open(2), so the umask applies to a new file.
  File(fs::path path, int flags, unsigned mode = 0666);
  /// Opens a file read-only. Once any process writes to the file, `read_at` throws, so that old and
  /// new bytes are never mixed.
  static File open_to_read(fs::path path);
  static File standard_input();
  /// Duplicates the descriptor. This works even if the file has been renamed or deleted.
  File duplicate() const;
  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  ~File();

  const fs::path& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  uint64_t size() const;
  /// Returns nanoseconds since the epoch.
  int64_t modification_time() const;

  /// Fills all of `target`. Throws IoError if the file ends first.
  void read_at(uint64_t offset, std::span<std::byte> target) const;
  /// Reads from the current position, and works on pipes. Returns the number of bytes read, which
  /// is 0 at the end of the file.
  size_t read_some(std::span<char> target);
  /// Asks the kernel to start reading a range that `read_at` will want soon.
  void read_ahead(uint64_t offset, uint64_t bytes) const;

  void write(std::string_view bytes);
  void sync();

 private:
  friend class AtomicFile;
  /// Takes ownership of `descriptor`. Errors name `path`.
  File(int descriptor, fs::path path) : path_(std::move(path)), descriptor_(descriptor) {}

  fs::path path_;
  int descriptor_ = -1;
  // `read_at` throws if the modification time differs from this value.
  std::optional<int64_t> mtime_at_open_;
};

/// Removes from `file` the group and other permissions that `original` lacks. Does nothing if
/// `original` does not exist.
void restrict_permissions(const fs::path& file, const fs::path& original);

/// Writes a temporary file and renames it over the target at `commit`, so readers never see a
/// partial file. Group and others get no permission that the replaced file denied them.
class AtomicFile {
 public:
  explicit AtomicFile(const fs::path& target);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::string_view bytes) { temporary_.write(bytes); }
  void commit();

 private:
  fs::path temporary_path_;
  RemoveOnSignal remove_on_signal_{temporary_path_};
  File temporary_;  // Errors name the target's path, which the user knows.
  bool committed_ = false;
};

/// Throws InputError if `start`, the beginning of a file, is a Git LFS pointer. A clone made
/// without Git LFS has such pointers in place of large files.
void check_not_lfs_pointer(std::string_view start, std::string_view where);

/// Reads a whole file. Throws InputError if the file has more than `limit` bytes.
std::string read_file(const fs::path& path, uint64_t limit);
/// Writes a whole file atomically.
void write_file(const fs::path& path, std::string_view bytes);

}  // namespace shardfit
