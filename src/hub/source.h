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

/// The files of one model: a local folder, or one commit of a hub repository behind the cache that
/// huggingface_hub shares. File names are relative, and one that leads outside is an InputError.
/// It serves one thread at a time.
class Source {
 public:
  virtual ~Source() = default;

  /// Where fetched files lie: the user's folder, or the commit's snapshot in the cache.
  virtual const std::filesystem::path& folder() const = 0;
  /// The commit that the revision resolved to, once. A local folder has none.
  virtual std::optional<std::string> commit() const = 0;

  /// The file's size without downloading it, or nothing if the model has no such file.
  virtual std::optional<uint64_t> size(const std::string& file) = 0;
  /// `folder() / file`, downloaded first if need be, or nothing if the model has no such file.
  /// A file above `limit` bytes is an InputError that names the limit, before any download.
  virtual std::optional<std::filesystem::path> fetch(const std::string& file,
                                                     uint64_t limit = UINT64_MAX) = 0;
  /// Up to `bytes` bytes from `offset`, fewer only where the file ends, with no full download.
  virtual std::string read(const std::string& file, uint64_t offset, uint64_t bytes) = 0;

  /// Where a file's header ends, from its first bytes. It may be called on any thread.
  using HeaderEnd = std::function<uint64_t(std::string_view start)>;
  /// A hint that these files' sizes and headers will be asked for. Failures show only then.
  virtual void read_ahead(const std::vector<std::string>& /*files*/, const HeaderEnd& /*end_of*/) {}

  /// Why a required file may be missing, and the cure. It ends "MODEL has no FILE: ...".
  virtual std::string absence_hint() const = 0;
};

/// `model` is a folder or a hub id. An empty `revision` means the main branch.
std::unique_ptr<Source> open_source(const std::string& model, const std::string& revision,
                                    const Reporter& reporter);

/// Refuses a name that could lead outside a model's folder. `where` says who gave the name.
void check_file_name(std::string_view file, std::string_view where);

}  // namespace shardfit::hub
