// The state file that calibration, training and recipes save for `--resume`.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"
#include "base/json.h"

namespace shardfit {

/// A saved state holds a format version, the identity of its run, and the run's own progress.
class ResumeState {
 public:
  /// A setting or an input that must be the same for a run to resume.
  struct Field {
    std::string key;          ///< Saved states store the key, so it must never change.
    std::string description;  ///< Completes "a run with ..." in the error for a different value.
    Json value;
  };
  using Identity = std::vector<Field>;

  /// Returns the document to save.
  static Json document(const Identity& identity, Json::Object progress = {});
  /// Returns the identity in the form that `check_matches_rank0` takes.
  static Json::Object by_description(const Identity& identity);
  /// Returns the identity as a part of the job that `OutputFolder::begin` takes. It uses the field
  /// names of state format 1, so that a job's digest is the same in every release.
  static Json::Object as_job(const Identity& identity);

  /// Reads a saved state, and migrates format 1. Throws InputError for a newer format.
  explicit ResumeState(const fs::path& file);

  /// Returns a member of the saved progress.
  JsonField operator[](std::string_view key) const { return JsonField(document_, where_)[key]; }
  const Json& saved_value(const Field& field) const {
    return (*this)["identity"][field.key].json();
  }
  /// Returns the error message for the first field that differs, or an empty string.
  std::string mismatch(const Identity& identity) const;
  /// Throws that message as an InputError, if there is one.
  void check(const Identity& identity) const;
  /// Whether release 0.1.0 saved the state. That release tokenized some data sets differently.
  bool is_from_first_release() const { return is_from_first_release_; }

 private:
  Json document_;
  std::string where_;
  bool is_from_first_release_ = false;
};

}  // namespace shardfit
