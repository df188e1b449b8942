// Publishes a model's or an adapter's folder as one transaction that can be repeated.
#pragma once

#include <map>
#include <optional>

#include "base/json.h"
#include "checkpoint/output_target.h"

namespace shardfit {

/// Refuses a disk on which the files of a folder cannot grow to that size.
void require_room(const fs::path& folder, uint64_t needed);

/// A job writes into a hidden, private stage, which it keeps locked. `commit` records that the
/// result is whole, and then moves it into the target. From that record on, nothing deletes the
/// result: the next run on this target finishes the move, whatever its own job is.
class OutputFolder {
 public:
  enum class Contents { model, adapter };
  struct Claim {
    fs::path source;         ///< The target must hold no file of the model in this folder.
    bool overwrite = false;  ///< A target that is not empty needs this. It clears saved state.
    bool resume = false;     ///< Keeps saved state.
    Contents contents = Contents::model;
    /// Other files that the job reads. They are kept, and weights among them limit the
    /// permissions of the new weights, as the source's do.
    std::vector<fs::path> inputs;
    fs::path teacher;  ///< The target must not hold this model either.
  };
  struct Result {
    Json report;  ///< What `begin` gives a run that repeats this one.
    /// Folders of the workshop whose files join those of `path()`, by their subfolder in the
    /// target.
    std::map<std::string, fs::path> parts;
    std::vector<std::string> discarded;  ///< Folders of the target to remove afterwards.
  };

  OutputFolder(const fs::path& target, Claim claim);
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;
  ~OutputFolder();

  /// Call it before any work. `job` is all that decides the result. If a run of this job was killed
  /// after its result was whole, the output is now complete and this returns that run's report.
  /// `continues` says that the target holds this job's own checkpoints.
  std::optional<Json> begin(const Json& job, bool continues = false);
  /// Whether `begin` will find that.
  bool has_finished(const Json& job) const;
  /// Whether this run resumes one of `job` that had `overwrite`.
  bool resumes_overwrite(const Json& job) const;

  /// Where to write.
  const fs::path& path() const { return stage_; }
  /// For what is no part of the model. Once this has `kSavedState`, no error or signal clears
  /// anything.
  fs::path workshop() const;
  static constexpr const char* kSavedState = "state.json";
  void save_state(std::string_view text);

  /// Moves a folder of the workshop into the target in one step, ahead of the result.
  void deliver(const fs::path& folder, const std::string& name) const;
  /// Removes such a folder in one step.
  void discard(const std::string& name) const;

  void commit(const Result& result);

 private:
  void lock_stage();
  void lock(const fs::path& stage);
  void clear_stage(bool keeps_state) const;
  void admit() const;
  void limit_permissions(const fs::path& file, const std::string& name) const;
  void publish(Json record);
  void move_into_target(Json& record) const;

  Claim claim_;
  OutputTarget target_;
  fs::path stage_;
  std::string job_;
  std::optional<File> lock_;
  std::optional<Unfinished> unfinished_;
};

}  // namespace shardfit
