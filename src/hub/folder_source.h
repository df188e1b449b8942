// The `Source` for a model in a local folder.
#pragma once

#include <utility>

#include "hub/source.h"

namespace shardfit::hub {

/// Reads the files that a folder currently holds. They may be symlinks, as in a cache snapshot.
class FolderSource final : public Source {
 public:
  explicit FolderSource(std::filesystem::path folder) : folder_(std::move(folder)) {}

  const std::filesystem::path& folder() const override { return folder_; }
  std::optional<std::string> commit() const override { return std::nullopt; }
  std::optional<uint64_t> size(const std::string& file) override;
  std::optional<std::filesystem::path> fetch(const std::string& file, uint64_t limit) override;
  std::string read(const std::string& file, uint64_t offset, uint64_t bytes) override;
  std::string missing_file_hint() const override;

 private:
  std::filesystem::path folder_;
};

/// Throws an InputError if `size` is above `limit`. Both are in bytes.
void check_size_limit(std::string_view file, uint64_t size, uint64_t limit);

}  // namespace shardfit::hub
