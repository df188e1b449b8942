// Uniform access to a model's files, whether they are in a local folder or on the hub.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardfit/reporter.h"

namespace shardfit::hub {

/// The files of one model. This base class reads a local folder, whose files may be symlinks. The
/// subclass for hub repositories downloads one commit's files into huggingface_hub's cache. File
/// names are relative, and a name that escapes the folder is an InputError. A source is not
/// thread-safe.
class Source {
 public:
  explicit Source(std::filesystem::path folder = {}) : folder_(std::move(folder)) {}
  virtual ~Source() = default;

  /// The folder of the fetched files: the user's folder, or the commit's snapshot in the cache.
  const std::filesystem::path& folder() const { return folder_; }
  /// The commit that the revision resolved to when the source was opened. A local folder has none.
  virtual std::optional<std::string> commit() const { return std::nullopt; }

  /// Returns the file's size without downloading it, or nullopt if the model has no such file.
  virtual std::optional<uint64_t> size(const std::string& file);
  /// Downloads the file if needed and returns `folder() / file`, or nullopt if it does not exist. A
  /// file above `limit` bytes is an InputError, which is thrown before the download.
  virtual std::optional<std::filesystem::path> fetch(const std::string& file,
                                                     uint64_t limit = UINT64_MAX);
  /// Reads `bytes` bytes at `offset`, or fewer if the file ends. It never downloads the whole file.
  virtual std::string read(const std::string& file, uint64_t offset, uint64_t bytes);

  /// Computes the end offset of a file's header from its first bytes. Any thread may call it.
  using HeaderEnd = std::function<uint64_t(std::string_view start)>;
  /// Fetches the sizes and headers of `files` in parallel. This is only an optimization: an error
  /// is reported later, by `size` or `read`.
  virtual void prefetch_headers(const std::vector<std::string>& /*files*/,
                                const HeaderEnd& /*end_of*/) {}

  /// Says why a required file may be missing and what to do. The hint is appended to the message
  /// "MODEL has no FILE: ".
  virtual std::string missing_file_hint() const;

 protected:
  std::filesystem::path folder_;
};

/// `model` is a folder or a hub id. An empty `revision` means the main branch.
std::unique_ptr<Source> open_source(const std::string& model, const std::string& revision,
                                    const Reporter& reporter);

/// Throws if `file` could escape the model's folder. `where` names the origin of `file`.
void check_file_name(std::string_view file, std::string_view where);
/// Throws an InputError if `size` is above `limit`. Both are in bytes.
void check_size_limit(std::string_view file, uint64_t size, uint64_t limit);

}  // namespace shardfit::hub
