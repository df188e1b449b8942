#include "checkpoint/writer/output_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <cerrno>
#include <vector>

#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"
#include "checkpoint/formats/adapter_files.h"
#include "checkpoint/writer/file_names.h"
#include "hub/checksum.h"
#include "hub/source.h"
#include "shardfit/size.h"

namespace shardfit {
namespace {

constexpr std::string_view kStagingSuffix = ".shardfit-partial";
constexpr const char* kWorkDirectory = ".workshop";
/// The file that marks a result as complete. It moves from the staging directory to the target
/// after all other files, and removing it is the job's last step.
constexpr const char* kCommitRecord = ".shardfit-finished";
constexpr int64_t kCommitRecordVersion = 1;
/// A folder with this prefix and the job's digest shows that the job may replace the old result.
constexpr std::string_view kOverwriteMarker = ".overwrite-";

/// Returns the absolute path, with links resolved and no trailing slash.
fs::path resolved(const fs::path& path) {
  if (path.empty()) fail("--output must name a folder");
  std::error_code error;
  const fs::path full = fs::weakly_canonical(fs::absolute(path), error);
  errno = error.value();
  if (error) fail_on_file("create", path);
  return full.has_filename() ? full : full.parent_path();
}

bool path_exists(const fs::path& path) {
  std::error_code unknown;
  return fs::exists(fs::symlink_status(path, unknown));
}

bool has_saved_state(const fs::path& staging_dir) {
  return path_exists(staging_dir / kWorkDirectory / OutputFolder::kStateFile);
}

bool has_recoverable_work(const fs::path& staging_dir) {
  return has_saved_state(staging_dir) || path_exists(staging_dir / kCommitRecord);
}

std::string digest_of_job(const Json& job) {
  hub::Digest digest(hub::Digest::Kind::sha256);
  digest.update(job.dump());
  return digest.hex();
}

Json read_commit_record(const fs::path& folder) {
  Json record = Json::read(folder / kCommitRecord, limits::kIndexBytes);
  const JsonField version =
      JsonField(record, printable((folder / kCommitRecord).string()))["version"];
  if (version.integer(1, INT64_MAX) > kCommitRecordVersion)
    version.reject("is newer than this program reads");
  return record;
}

/// Checks that a file name in the commit record does not lead out of its folder.
std::string checked_name(const std::string& name) {
  hub::check_file_name(name, kCommitRecord);
  return name;
}

std::vector<std::string> checked_names(const JsonField& list) {
  std::vector<std::string> names;
  for (const JsonField& item : list.items()) names.push_back(checked_name(item.string()));
  return names;
}

// Counts allocated blocks, because the files of a resumed run are sparse.
uint64_t bytes_on_disk(const fs::path& folder) {
  constexpr uint64_t kBlock = 512;
  uint64_t bytes = 0;
  for (const auto& entry : fs::directory_iterator(folder)) {
    if (struct stat file{}; ::stat(entry.path().c_str(), &file) == 0)
      bytes += kBlock * file.st_blocks;
  }
  return bytes;
}

}  // namespace

void require_disk_space(const fs::path& folder, uint64_t needed) {
  const uint64_t available = fs::space(folder).available + bytes_on_disk(folder);
  if (available < needed) {
    fail<IoError>(
        "the output needs {} of disk space in {}, where {} is free; name another --output",
        format_size(needed), printable(folder.parent_path().string()), format_size(available));
  }
}

OutputFolder::OutputFolder(const fs::path& target, Options options)
    : options_(std::move(options)),
      target_{resolved(target),
              options_.contents == Contents::model ? kModelConfigFile : AdapterConfig::kFile,
              options_.inputs} {
  const auto check_target = [&] {
    target_.check(options_.source);
    if (!options_.teacher.empty()) target_.check(options_.teacher);
  };
  check_target();
  lock_staging_dir();
  if (path_exists(staging_dir_ / kCommitRecord)) {
    publish(read_commit_record(staging_dir_));
    lock_staging_dir();
    check_target();
  }
  if (has_saved_state(staging_dir_) && !options_.resume && !options_.overwrite) {
    fail(
        "an unfinished run has saved its state in {}; pass --resume to go on, or --overwrite to "
        "start again",
        printable(staging_dir_.string()));
  }
  // Otherwise only `begin` can tell whether the target's files are this job's own.
  if (!options_.resume && !path_exists(target_.folder / kCommitRecord)) {
    try {
      check_may_write();
    } catch (const InputError&) {
      erase_path(staging_dir_);
      throw;
    }
  }
  const bool keeps_state = options_.resume && has_saved_state(staging_dir_);
  if (!keeps_state) unfinished_.emplace(staging_dir_);
  clear_staging_dir(keeps_state);
  make_folders(work_directory());
  std::error_code unsupported;
  fs::permissions(staging_dir_, fs::perms::group_all | fs::perms::others_all,
                  fs::perm_options::remove, unsupported);
}

// The staging directory of a new folder is beside it, so that the folder appears in one rename. For
// an existing folder it is inside, because the folder may be a mount point or the only writable
// place. The folder may appear while a job runs, so every run has to look in both places.
void OutputFolder::lock_staging_dir() {
  const fs::path& folder = target_.folder;
  const fs::path beside =
      folder.parent_path() / fmt::format(".{}{}", folder.filename().string(), kStagingSuffix);
  if (!path_exists(folder) || path_exists(beside)) {
    lock(beside);
    if (!path_exists(folder) || has_recoverable_work(beside)) return;
    erase_path(beside);
  }
  lock(folder / kStagingSuffix);
}

void OutputFolder::lock(const fs::path& staging_dir) {
  staging_dir_ = staging_dir;
  std::error_code error;
  fs::create_directories(staging_dir_, error);
  errno = error.value();
  if (error) fail_on_file("create", target_.folder);
  const int descriptor =
      lock_.emplace(staging_dir_, O_RDONLY | O_DIRECTORY | O_NOFOLLOW).descriptor();
  const bool held = ::flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  // The run that held the lock may have just renamed the staging directory to the target.
  struct stat locked {};
  struct stat named {};
  if (held || ::fstat(descriptor, &locked) != 0 || ::lstat(staging_dir_.c_str(), &named) != 0 ||
      locked.st_ino != named.st_ino) {
    fail("another run is writing {}; wait for it, or name another --output",
         printable(target_.folder.string()));
  }
}

// Release 0.1.0 copied arbitrary files into the staging directory, so a resumed run keeps only the
// files that belong to a model.
void OutputFolder::clear_staging_dir(bool keeps_state) const {
  if (!keeps_state && has_saved_state(staging_dir_)) erase_path(work_directory() / kStateFile);
  const std::vector<fs::path> entries(fs::directory_iterator(staging_dir_), {});
  for (const fs::path& entry : entries) {
    const std::string name = entry.filename();
    const bool is_state = name == kWorkDirectory || is_result_file(name);
    if (!(keeps_state && is_state) && !(options_.resume && name.starts_with(kOverwriteMarker)))
      erase_path(entry);
  }
}

void OutputFolder::check_may_write() const {
  if (options_.overwrite || (options_.resume ? !target_.holds_result() : target_.is_empty()))
    return;
  const char* kind = options_.contents == Contents::model ? "model" : "adapter";
  const std::string display_path = printable(target_.folder.string());
  if (!options_.resume)
    fail("{} exists; pass --overwrite to replace the {} in it", display_path, kind);
  fail("--resume: {} holds a finished {}; pass --overwrite to replace it", display_path, kind);
}

OutputFolder::~OutputFolder() {
  std::error_code ignored;
  if (lock_ && !has_recoverable_work(staging_dir_)) fs::remove_all(staging_dir_, ignored);
}

bool OutputFolder::resumes_overwrite(const Json& job) const {
  return path_exists(staging_dir_ / (std::string(kOverwriteMarker) + digest_of_job(job)));
}

bool OutputFolder::has_finished(const Json& job) const {
  if (!path_exists(target_.folder / kCommitRecord) || !fs::exists(target_.folder / target_.config))
    return false;
  const Json record = read_commit_record(target_.folder);
  return JsonField(record, kCommitRecord)["job"].string() == digest_of_job(job);
}

std::optional<Json> OutputFolder::begin(const Json& job, bool has_own_checkpoints) {
  job_digest_ = digest_of_job(job);
  std::optional<Json> report;
  if (has_finished(job)) {
    const Json record = read_commit_record(target_.folder);
    const JsonField saved = JsonField(record, kCommitRecord)["report"];
    report = saved.given() ? saved.json() : Json();
    erase_path(staging_dir_);
    unfinished_.reset();
    lock_.reset();
  } else {
    options_.overwrite |= has_own_checkpoints || resumes_overwrite(job);
    check_may_write();
    if (options_.overwrite && !has_own_checkpoints)
      make_folders(staging_dir_ / (std::string(kOverwriteMarker) + job_digest_));
  }
  if (path_exists(target_.folder / kCommitRecord)) erase_path(target_.folder / kCommitRecord);
  return report;
}

fs::path OutputFolder::work_directory() const {
  return staging_dir_ / kWorkDirectory;
}

void OutputFolder::save_state(std::string_view text) {
  const auto signal_guard = RemoveOnSignal::defer_removal();
  write_file(work_directory() / kStateFile, text);
  unfinished_.reset();
}

void OutputFolder::limit_permissions(const fs::path& file, const std::string& name) const {
  restrict_permissions(file, options_.source / name);
  restrict_permissions(file, target_.folder / name);
  if (!name.ends_with(".safetensors")) return;
  std::vector<fs::path> others = options_.inputs;
  for (const fs::path& folder : {options_.source, target_.folder}) {
    std::error_code absent;
    others.insert(others.end(), fs::directory_iterator(folder, absent), {});
  }
  for (const fs::path& other : others) {
    if (other.extension() == ".safetensors") restrict_permissions(file, other);
  }
}

void OutputFolder::publish_subfolder(const fs::path& folder, const std::string& name) const {
  for (const std::string& file : result_files(folder)) limit_permissions(folder / file, file);
  sync_folder(folder);
  const auto signal_guard = RemoveOnSignal::defer_removal();
  make_folders(target_.folder);
  move_path(folder, target_.folder / name);
  sync_folder(target_.folder);
}

void OutputFolder::remove_subfolder(const std::string& name) const {
  const fs::path trash = staging_dir_ / ".discarded";
  const auto signal_guard = RemoveOnSignal::defer_removal();
  if (path_exists(trash)) erase_path(trash);
  if (!path_exists(target_.folder / name)) return;
  move_path(target_.folder / name, trash);
  erase_path(trash);
}

void OutputFolder::commit(const Result& result) {
  std::map<std::string, std::string> origins;
  for (const auto& [subfolder, part] : result.parts) {
    for (const std::string& file : result_files(part)) {
      if (is_result_file(file))
        origins[fs::path(subfolder) / file] = (part / file).lexically_relative(staging_dir_);
    }
  }
  for (const std::string& file : result_files(staging_dir_)) origins[file] = file;
  for (const auto& [name, origin] : origins) limit_permissions(staging_dir_ / origin, name);
  Json::Array inputs;
  for (const fs::path& input : options_.inputs) {
    if (!input.empty() && is_utf8(fs::absolute(input).native()))
      inputs.emplace_back(fs::absolute(input).native());
  }
  // The work directory has the mode that a new folder gets here. The source folder's mode limits
  // it, because a private folder may hold world-readable files.
  std::error_code unknown;
  const fs::perms allowed =
      fs::status(options_.source, unknown).permissions() | fs::perms::owner_all;
  const auto mode =
      static_cast<int>(fs::status(work_directory()).permissions() & (allowed | fs::perms::set_gid));
  const Json record = Json::Object{{"version", kCommitRecordVersion},
                                   {"job", job_digest_},
                                   {"report", result.report},
                                   {"config", target_.config},
                                   {"overwrite", options_.overwrite},
                                   {"mode", mode},
                                   {"inputs", std::move(inputs)},
                                   {"files", Json::Object(origins.begin(), origins.end())},
                                   {"discarded", Json::array_of(result.discarded)}};
  const auto signal_guard = RemoveOnSignal::defer_removal();
  write_file(staging_dir_ / kCommitRecord, record.dump());
  unfinished_.reset();
  sync_folder(staging_dir_);
  publish(record);
  erase_path(target_.folder / kCommitRecord);
}

// Every step here can be repeated.
void OutputFolder::publish(Json record) {
  const auto signal_guard = RemoveOnSignal::defer_removal();
  const auto with_recovery_hint = [&](const std::exception& error) {
    return fmt::format(
        "{}. The finished result is kept in {}; the same command with --resume "
        "moves it into place",
        error.what(), printable(staging_dir_.string()));
  };
  try {
    move_into_target(record);
  } catch (const InputError& error) {
    throw InputError(with_recovery_hint(error));
  } catch (const std::exception& error) {
    throw IoError(with_recovery_hint(error));
  }
  lock_.reset();
}

void OutputFolder::move_into_target(Json& record) const {
  const fs::path& folder = target_.folder;
  const JsonField root(record, printable((staging_dir_ / kCommitRecord).string()));
  std::vector<std::string> files;
  for (const auto& [name, origin] : root["files"].members()) {
    const fs::path from = staging_dir_ / checked_name(origin.string());
    const fs::path to = staging_dir_ / files.emplace_back(checked_name(name));
    if (from != to && path_exists(from)) {
      make_folders(to.parent_path());
      move_path(from, to);
    }
    // The user has removed a part of the result, so the rest is of no use.
    if (!path_exists(to) && !(root["fresh"].given() && fs::exists(folder / name))) {
      erase_path(staging_dir_ / kCommitRecord);
      return erase_path(staging_dir_);
    }
  }
  const std::vector<fs::path> entries(fs::directory_iterator(staging_dir_), {});
  for (const fs::path& entry : entries) {
    const std::string name = entry.filename();
    if (name.starts_with('.') && name != kCommitRecord && name != FolderSwap::kLinksFolder)
      erase_path(entry);
  }
  std::error_code unsupported;
  fs::permissions(staging_dir_, static_cast<fs::perms>(root["mode"].integer(0, 07777)),
                  unsupported);
  sync_folder(staging_dir_);
  if (!path_exists(folder) && ::rename(staging_dir_.c_str(), folder.c_str()) == 0)
    return sync_folder(folder.parent_path());

  // The lists of new and removed files are saved once, because the swap changes what the target
  // holds.
  const std::string config = checked_name(root["config"].string());
  if (!root["fresh"].given()) {
    OutputTarget target{folder, config};
    for (const JsonField& input : root["inputs"].items())
      target.inputs.emplace_back(input.string());
    const FolderSwap swap =
        target.plan_swap(staging_dir_, files, root["overwrite"].boolean() || options_.overwrite);
    record.set("fresh", Json::array_of(swap.new_files));
    record.set("retired", Json::array_of(swap.removed_files));
    write_file(staging_dir_ / kCommitRecord, record.dump());
  }
  FolderSwap{staging_dir_, folder, checked_names(root["fresh"]), checked_names(root["retired"]),
             config}
      .run();
  for (const std::string& name : checked_names(root["discarded"])) remove_subfolder(name);
  move_path(staging_dir_ / kCommitRecord, folder / kCommitRecord);
  erase_path(staging_dir_);
}

}  // namespace shardfit
