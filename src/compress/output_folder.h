#pragma once

#include <optional>

#include "base/file.h"

namespace shardfit {

/// A model's folder that is written in a hidden place, and appears at `commit`. A run that is
/// still at it makes this one fail. What a killed run left there is cleared, unless it saved state.
class OutputFolder {
 public:
  /// A folder that is not empty needs `overwrite`, and must hold no file of the model in `source`.
  /// Saved state needs `resume` to be kept, or `overwrite` to be cleared.
  OutputFolder(const fs::path& target, bool overwrite, const fs::path& source, bool resume = false);
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;
  ~OutputFolder();

  /// Where to write.
  const fs::path& path() const { return stage_; }
  /// For what is no part of the model. Once this has `kSavedState`, no error or signal clears
  /// anything.
  fs::path workshop() const;
  static constexpr const char* kSavedState = "state.json";
  void save_state(std::string_view text);
  void copy(const fs::path& from, const fs::path& name) const;

  /// A new folder appears in one step. In an old one the model's files are replaced and all others
  /// stay; it lacks `config.json` until the last step.
  void commit();

 private:
  void lock_stage();
  bool has_saved_state() const;
  void replace_model() const;

  fs::path target_;
  bool exists_;
  fs::path stage_;
  std::optional<File> lock_;
  std::optional<Unfinished> unfinished_;
};

}  // namespace shardfit
