#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "base/unfinished.h"

namespace shardfit {

namespace fs = std::filesystem;

/// Throws for the current `errno`: InputError where the user named a wrong path, else IoError.
[[noreturn]] void fail_on_file(std::string_view action, const fs::path& path);

/// An open file. Every failure names its path. Reads at an offset are safe from many threads.
class File {
 public:
  /// `flags` are those of open(2). A new file gets what the umask leaves of `mode`.
  File(fs::path path, int flags, unsigned mode = 0666);
  /// `read_at` fails from the moment that anyone writes to the file, so old and new bytes never
  /// mix.
  static File open_to_read(fs::path path);
  static File standard_input();
  /// The same open file, whatever has become of its name.
  File duplicate() const;
  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  ~File();

  const fs::path& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  uint64_t size() const;
  /// In nanoseconds since the epoch.
  int64_t modification_time() const;

  /// Fills `target`, or throws IoError: the file is shorter than its reader knew it to be.
  void read_at(uint64_t offset, std::span<std::byte> target) const;
  /// Reads on from the current position, of a pipe too. Returns 0 at the end.
  size_t read_some(std::span<char> target);
  /// Asks the kernel to start reading a range that `read_at` will want soon.
  void read_ahead(uint64_t offset, uint64_t bytes) const;

  void write(std::string_view bytes);
  void sync();

 private:
  friend class AtomicFile;
  /// Takes over `descriptor`; errors name `path`.
  File(int descriptor, fs::path path) : path_(std::move(path)), descriptor_(descriptor) {}

  fs::path path_;
  int descriptor_ = -1;
  std::optional<int64_t> opened_version_;  // The modification time that `read_at` insists on.
};

/// Takes from `file` each permission of group and others that `original` lacks, if that exists.
void restrict_permissions(const fs::path& file, const fs::path& original);

/// A file that appears whole at `commit`, or not at all. It is as private as the one it replaces.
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
  Unfinished unfinished_{temporary_path_};
  File temporary_;  // Goes by the target's path, which is the one that the user knows.
  bool committed_ = false;
};

/// An InputError for the stand-in that a clone without Git LFS has for a large file.
void check_not_lfs_pointer(std::string_view start, std::string_view where);

/// The whole file. Past `limit` bytes it is an InputError that names the limit.
std::string read_file(const fs::path& path, uint64_t limit);
void write_file(const fs::path& path, std::string_view bytes);

}  // namespace shardfit
