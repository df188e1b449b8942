// Publishes the output folder of a model or an adapter as one transaction that survives a crash.
#pragma once

#include <map>
#include <optional>

#include "base/json.h"
#include "checkpoint/writer/output_target.h"

namespace shardfit {

/// Throws an IoError if the disk has no space for the folder's files to grow to `needed` bytes.
void require_disk_space(const fs::path& folder, uint64_t needed);

/// A job writes into a hidden, private staging directory, which it keeps locked. `commit` writes a
/// record that the result is complete, and then moves the result into the target folder. Once that
/// record exists, nothing deletes the result. If the job dies, the next run on the same target
/// finishes the move, even if that run is a different job.
class OutputFolder {
 public:
  enum class Contents { model, adapter };
  struct Options {
    /// Folder of the input model. The target must not hold any of its files.
    fs::path source;
    /// Allows a target folder that is not empty. Also clears the saved state, unless `resume` is
    /// set.
    bool overwrite = false;
    bool resume = false;  ///< Keeps saved state.
    Contents contents = Contents::model;
    /// Other files that the job reads. They are never removed. The output weights never get wider
    /// permissions than a safetensors file in this list or in the input model.
    std::vector<fs::path> inputs;
    fs::path teacher;  ///< The target must not hold the teacher model either.
  };
  struct Result {
    Json report;  ///< `begin` returns this report if the finished job is run again.
    /// More folders to move into the target, besides `path()`. Each key is a subfolder of the
    /// target. Each value is the folder in the work directory that holds the subfolder's files.
    std::map<std::string, fs::path> parts;
    std::vector<std::string> discarded;  ///< Subfolders of the target to remove afterwards.
  };

  OutputFolder(const fs::path& target, Options options);
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;
  ~OutputFolder();

  /// Must be called before any work. `job` holds everything that determines the result. An earlier
  /// run of the same job may have been killed after writing its commit record. The output is then
  /// already complete, and `begin` returns that run's report. `has_own_checkpoints` means that the
  /// target holds training checkpoints of this job.
  std::optional<Json> begin(const Json& job, bool has_own_checkpoints = false);
  /// Whether `begin` will return the report of a finished run.
  bool has_finished(const Json& job) const;
  /// Whether this run resumes a run of `job` that was started with `overwrite`.
  bool resumes_overwrite(const Json& job) const;

  /// Returns the staging directory, where the job writes its result.
  const fs::path& path() const { return staging_dir_; }
  /// Returns the directory for files that are not part of the result. Once `kStateFile` is saved
  /// there, an error or a signal no longer deletes the staging directory.
  fs::path work_directory() const;
  static constexpr const char* kStateFile = "state.json";
  void save_state(std::string_view text);

  /// Atomically moves a folder from the work directory into the target, before the commit.
  void publish_subfolder(const fs::path& folder, const std::string& name) const;
  /// Atomically removes a subfolder of the target.
  void remove_subfolder(const std::string& name) const;

  void commit(const Result& result);

 private:
  void lock_staging_dir();
  void lock(const fs::path& staging_dir);
  void clear_staging_dir(bool keeps_state) const;
  void check_may_write() const;
  void limit_permissions(const fs::path& file, const std::string& name) const;
  void publish(Json record);
  void move_into_target(Json& record) const;

  Options options_;
  OutputTarget target_;
  fs::path staging_dir_;
  std::string job_digest_;
  std::optional<File> lock_;
  std::optional<RemoveOnSignal> unfinished_;
};

}  // namespace shardfit
