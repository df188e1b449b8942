// The state file that calibration, training and recipes save for `--resume`.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"
#include "base/json.h"

namespace shardfit {

/// A saved state holds a format version, the run's identity and the run's progress. The identity
/// lists the settings and inputs that must match for the run to resume.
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
  /// Converts the identity to JSON members for the `job` argument of `OutputFolder::begin`. The
  /// members have the field names of state format 1, so that a job's digest is the same in every
  /// release.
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
  /// Throws an InputError with the message from `mismatch` if any field differs.
  void check(const Identity& identity) const;
  /// Whether release 0.1.0 saved the state. That release tokenized some data sets differently.
  bool is_from_first_release() const { return is_from_first_release_; }

 private:
  Json document_;
  std::string where_;
  bool is_from_first_release_ = false;
};

}  // namespace shardfit
