#pragma once

#include <optional>

#include "base/file.h"

namespace shardfit {

/// Refuses a disk on which the files of a folder cannot grow to that size.
void require_room(const fs::path& folder, uint64_t needed);

/// A model's or an adapter's folder that is written in a hidden place, and appears at `commit`. A
/// run that is still at it makes this one fail. What a killed run left there is cleared, unless it
/// saved state.
class OutputFolder {
 public:
  enum class Contents { model, adapter };
  struct Claim {
    fs::path source;         ///< The target must hold no file of the model in this folder.
    bool overwrite = false;  ///< A target that is not empty needs this. It clears saved state.
    bool resume = false;     ///< Keeps saved state.
    Contents contents = Contents::model;
    bool appears_at_once = false;  ///< The target is made now, and is empty until `commit`.
  };

  OutputFolder(const fs::path& target, const Claim& claim);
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
  /// Moves in all that a folder of the workshop holds.
  void adopt(const fs::path& folder) const;

  /// A new folder appears in one step. In an old one the model's files are replaced and all others
  /// stay; it lacks its config until the last step.
  void commit();

 private:
  void lock_stage();
  bool has_saved_state() const;
  void replace_model() const;

  fs::path target_;
  Contents contents_;
  bool exists_ = false;
  fs::path stage_;
  std::optional<File> lock_;
  std::optional<Unfinished> unfinished_;
};

}  // namespace shardfit
