#include "hub/download.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <random>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/file.h"
#include "base/strings.h"
#include "hub/checksum.h"
#include "hub/names.h"
#include "hub/source.h"
#include "shardfit/size.h"

namespace shardfit::hub {
namespace {

using namespace std::chrono_literals;

std::optional<uint64_t> size_on_disk(const fs::path& path) {
  std::error_code missing;
  const uint64_t size = fs::file_size(path, missing);
  return missing ? std::nullopt : std::optional(size);
}

/// Different files may share an ETag that is not a hash: web servers derive it from size and time.
std::string blob_name(const std::string& file, const FileMetadata& info) {
  if (is_hash(info.etag)) return info.etag;
  return "file-" + Digest(Digest::Kind::sha1).update(info.commit + "/" + file).hex();
}

/// The lock is held until the returned file closes. Returns nullopt where locking is impossible, as
/// on some network file systems.
std::optional<File> acquire_lock(const fs::path& path, const std::function<void()>& while_waiting) {
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  for (;;) {
    std::optional<File> lock;
    try {
      lock.emplace(path, O_RDWR | O_CREAT | O_NOFOLLOW);
    } catch (const Error&) {
      return std::nullopt;
    }
    if (::flock(lock->descriptor(), LOCK_EX | LOCK_NB) == 0) {
      // The previous holder may have deleted the lock file since we opened it.
      struct stat status {};
      if (::fstat(lock->descriptor(), &status) != 0 || status.st_nlink > 0) return lock;
    } else if (errno == EWOULDBLOCK) {
      while_waiting();
      std::this_thread::sleep_for(50ms);
    } else {
      return std::nullopt;
    }
  }
}

/// Reports progress at most every 50 ms. Only `finish`, after verification, reports 100%.
class ProgressMeter {
 public:
  ProgressMeter(const Reporter& reporter, const std::string& file)
      : reporter_(reporter), file_(file) {}

  void advance(uint64_t done, std::optional<uint64_t> total) {
    const auto now = std::chrono::steady_clock::now();
    if (now < next_report_ || done >= total.value_or(UINT64_MAX)) return;
    next_report_ = now + 50ms;
    reporter_.progress({file_, done, total.value_or(0)});
  }
  void finish(uint64_t size) const { reporter_.progress({file_, size, size}); }

 private:
  const Reporter& reporter_;
  const std::string& file_;
  std::chrono::steady_clock::time_point next_report_;
};

/// An `.incomplete` blob. If `resumable`, the file is left on disk for the next run.
class PartialBlob {
 public:
  PartialBlob(const fs::path& path, bool resumable, const FileMetadata& info)
      : file_(path, O_RDWR | O_CREAT | O_APPEND | O_NOFOLLOW),
        resumable_(resumable),
        etag_(info.etag),
        size_(file_.size()) {}
  PartialBlob(const PartialBlob&) = delete;
  PartialBlob& operator=(const PartialBlob&) = delete;
  ~PartialBlob() {
    if (!resumable_ || size_ == 0) ::unlink(file_.path().c_str());
  }

  uint64_t size() const { return size_; }

  /// Hashes the bytes that are already on disk. The ETag may be a SHA-256, a git blob SHA-1, which
  /// needs the final size first, or the plain SHA-1 that artifact proxies send. Any other ETag says
  /// nothing about the contents.
  void start_checksum(uint64_t total) {
    if (!is_hash(etag_)) return;
    if (etag_.size() == 64) {
      digests_.emplace_back(Digest::Kind::sha256);
    } else {
      digests_.emplace_back(Digest::Kind::sha1).update(fmt::format("blob {}{}", total, '\0'));
      digests_.emplace_back(Digest::Kind::sha1);
    }
    for (Digest& digest : digests_) digest.update(file_, 0, size_);
  }

  void append(std::string_view bytes) {
    file_.write(bytes);
    size_ += bytes.size();
    for (Digest& digest : digests_) digest.update(bytes);
  }

  /// Renames the file to `blob` if its size and checksum match. Otherwise deletes it.
  bool finish(std::optional<uint64_t> total, const fs::path& blob) {
    if (digests_.empty()) start_checksum(size_);
    const auto matches = [&](Digest& digest) { return digest.hex() == etag_; };
    if (size_ != total.value_or(size_) ||
        (is_hash(etag_) && std::ranges::none_of(digests_, matches))) {
      if (::unlink(file_.path().c_str()) != 0) fail_on_file("delete", file_.path());
      return false;
    }
    file_.sync();
    if (::rename(file_.path().c_str(), blob.c_str()) != 0) fail_on_file("write", blob);
    return true;
  }

 private:
  File file_;
  bool resumable_;
  std::string etag_;
  uint64_t size_;
  std::vector<Digest> digests_;  // One for each hash that the ETag may be.
};

void check_disk_space(const std::string& file, uint64_t bytes, const fs::path& folder) {
  std::error_code unknown;
  const fs::space_info space = fs::space(folder, unknown);
  // Some FUSE mounts report no capacity at all.
  if (unknown || space.capacity == 0 || bytes <= space.available) return;
  fail<IoError>(
      "{} needs {} more, but {} has only {} free; free some disk space, or set "
      "HF_HUB_CACHE to a folder on a larger disk",
      quote(file), format_size(bytes), printable(folder.string()), format_size(space.available));
}

/// Appends the rest of the file, and stops a server that sends more than it announced.
void download_remainder(PartialBlob& partial, Client& client, const std::string& file,
                        const FileMetadata& info, uint64_t limit, ProgressMeter& meter) {
  const auto receive = [&](std::string_view bytes, std::optional<uint64_t> stated) {
    const uint64_t least = std::max(partial.size() + bytes.size(), stated.value_or(0));
    if (info.size && (least > *info.size || stated.value_or(*info.size) != *info.size)) {
      fail<IoError>(
          "{} announced {} bytes for {}, but sends another size; try again later, or "
          "another HF_ENDPOINT",
          client.origin(), *info.size, quote(file));
    }
    check_size_limit(file, least, limit);
    partial.append(bytes);
    meter.advance(partial.size(), info.size ? info.size : stated);
  };
  const FileMetadata sent = client.get(info.commit, file, partial.size(), UINT64_MAX, receive);
  if (sent.state != FileMetadata::State::present) {
    fail<IoError>("{} lists {} but does not deliver it; try again later, or another HF_ENDPOINT",
                  client.origin(), quote(file));
  }
}

}  // namespace

void download(Client& client, const Cache& cache, const std::string& file, const FileMetadata& info,
              uint64_t limit, const Reporter& reporter) {
  check_size_limit(file, info.size.value_or(0), limit);
  cache.create_folders(info.commit, file);
  const std::string name = blob_name(file, info);
  const fs::path blob = cache.blob_path(name);
  fs::path incomplete_path = cache.blob_path(name + ".incomplete");

  ProgressMeter meter(reporter, file);
  bool waited = false;
  const std::optional<File> lock = acquire_lock(cache.lock_path(name), [&] {
    if (!std::exchange(waited, true)) {
      reporter.warn(fmt::format("waiting for another process that is downloading {}", quote(file)));
    }
    meter.advance(size_on_disk(incomplete_path).value_or(0), info.size);
  });
  // Only the lock's holder may write under the name that the next run will look for.
  if (!lock)
    incomplete_path =
        cache.blob_path(fmt::format("{}.{:08x}.incomplete", name, std::random_device()()));

  const auto is_complete = [&](const fs::path& path) {
    const std::optional<uint64_t> size = size_on_disk(path);
    return size && *size == info.size.value_or(*size);
  };
  const fs::path pointer = cache.snapshot_path(info.commit) / file;
  while (!is_complete(blob) && !is_complete(pointer)) {
    PartialBlob partial(incomplete_path, lock.has_value(), info);
    const uint64_t resume_size = partial.size();
    meter.advance(resume_size, info.size);
    if (info.size) {
      check_disk_space(file, *info.size - std::min(resume_size, *info.size), blob.parent_path());
      partial.start_checksum(*info.size);
    }
    if (resume_size < info.size.value_or(UINT64_MAX))
      download_remainder(partial, client, file, info, limit, meter);
    if (partial.finish(info.size, blob)) break;
    // If this was a resumed download, the old bytes may have been corrupt, so start again.
    if (resume_size == 0) {
      fail<IoError>(
          "{} arrived damaged from {}: it does not match its size and checksum, and was "
          "deleted; run the command again, or try another HF_ENDPOINT",
          quote(file), client.origin());
    }
  }
  cache.link_snapshot_file(info.commit, file, name);
  meter.finish(size_on_disk(pointer).value_or(0));
}

}  // namespace shardfit::hub
