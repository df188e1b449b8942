#pragma once

#include <optional>

#include "base/file.h"

namespace shardfit {

/// A model's folder that is written in a hidden place, and appears at `commit`. What a killed run
/// left there is cleared; a run that is still at it makes this one fail.
class OutputFolder {
 public:
  /// A folder that is not empty needs `overwrite`, and must hold no file of the model in `source`.
  OutputFolder(const fs::path& target, bool overwrite, const fs::path& source);
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;
  ~OutputFolder();

  /// Where to write.
  const fs::path& path() const { return stage_; }
  void copy(const fs::path& from, const fs::path& name) const;

  /// A new folder appears in one step. In an old one the model's files are replaced and all others
  /// stay; it lacks `config.json` until the last step.
  void commit();

 private:
  void lock_stage();
  void replace_model() const;

  fs::path target_;
  bool exists_;
  fs::path stage_;
  std::optional<File> lock_;
  std::optional<Unfinished> unfinished_;
};

}  // namespace shardfit
