#include "checkpoint/output_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <vector>

#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"
#include "checkpoint/adapter_files.h"
#include "checkpoint/file_names.h"
#include "hub/checksum.h"
#include "hub/source.h"
#include "shardfit/size.h"

namespace shardfit {
namespace {

constexpr std::string_view kStage = ".shardfit-partial";
constexpr const char* kWorkshop = ".workshop";
/// The file that marks a result as complete. It moves from the staging directory to the target
/// after all other files, and removing it is the job's last step.
constexpr const char* kRecord = ".shardfit-finished";
constexpr int64_t kRecordVersion = 1;
/// A folder with this prefix and the job's digest shows that the job may replace the old result.
constexpr std::string_view kOverwriteMark = ".overwrite-";

/// Returns the absolute path, with links resolved and no trailing slash.
fs::path resolved(const fs::path& path) {
  if (path.empty()) fail("--output must name a folder");
  std::error_code error;
  const fs::path full = fs::weakly_canonical(fs::absolute(path), error);
  errno = error.value();
  if (error) fail_on_file("create", path);
  return full.has_filename() ? full : full.parent_path();
}

bool is_there(const fs::path& path) {
  std::error_code unknown;
  return fs::exists(fs::symlink_status(path, unknown));
}

bool has_saved_state(const fs::path& stage) {
  return is_there(stage / kWorkshop / OutputFolder::kSavedState);
}

bool holds_work(const fs::path& stage) {
  return has_saved_state(stage) || is_there(stage / kRecord);
}

std::string digest_of_job(const Json& job) {
  hub::Digest digest(hub::Digest::Kind::sha256);
  digest.update(job.dump());
  return digest.hex();
}

Json read_record(const fs::path& folder) {
  Json record = Json::read(folder / kRecord, limits::kIndexBytes);
  const JsonField version = JsonField(record, printable((folder / kRecord).string()))["version"];
  if (version.integer(1, INT64_MAX) > kRecordVersion)
    version.reject("is newer than this program reads");
  return record;
}

/// Checks that a file name in the commit record does not lead out of its folder.
std::string checked_name(const std::string& name) {
  hub::check_file_name(name, kRecord);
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

void require_room(const fs::path& folder, uint64_t needed) {
  const uint64_t room = fs::space(folder).available + bytes_on_disk(folder);
  if (room < needed) {
    fail<IoError>(
        "the output needs {} of disk space in {}, where {} is free; name another --output",
        format_size(needed), printable(folder.parent_path().string()), format_size(room));
  }
}

OutputFolder::OutputFolder(const fs::path& target, Claim claim)
    : claim_(std::move(claim)),
      target_{resolved(target),
              claim_.contents == Contents::model ? kModelConfigFile : AdapterConfig::kFile,
              claim_.inputs} {
  target_.check(claim_.source);
  if (!claim_.teacher.empty()) target_.check(claim_.teacher);
  lock_stage();
  if (is_there(stage_ / kRecord)) {
    publish(read_record(stage_));
    lock_stage();
    target_.check(claim_.source);
  }
  if (has_saved_state(stage_) && !claim_.resume && !claim_.overwrite) {
    fail(
        "an unfinished run has saved its state in {}; pass --resume to go on, or --overwrite to "
        "start again",
        printable(stage_.string()));
  }
  // Otherwise only `begin` can tell whether the target's files are this job's own.
  if (!claim_.resume && !is_there(target_.folder / kRecord)) {
    try {
      admit();
    } catch (const InputError&) {
      erase_path(stage_);
      throw;
    }
  }
  const bool keeps_state = claim_.resume && has_saved_state(stage_);
  if (!keeps_state) unfinished_.emplace(stage_);
  clear_stage(keeps_state);
  make_folders(workshop());
  std::error_code unsupported;
  fs::permissions(stage_, fs::perms::group_all | fs::perms::others_all, fs::perm_options::remove,
                  unsupported);
}

// The staging directory of a new folder is beside it, so that the folder appears in one rename. For
// an existing folder it is inside, because the folder may be a mount point or the only writable
// place. The folder may appear while a job runs, so every run has to look in both places.
void OutputFolder::lock_stage() {
  const fs::path& folder = target_.folder;
  const fs::path beside =
      folder.parent_path() / fmt::format(".{}{}", folder.filename().string(), kStage);
  if (!is_there(folder) || is_there(beside)) {
    lock(beside);
    if (!is_there(folder) || holds_work(beside)) return;
    erase_path(beside);
  }
  lock(folder / kStage);
}

void OutputFolder::lock(const fs::path& stage) {
  stage_ = stage;
  std::error_code error;
  fs::create_directories(stage_, error);
  errno = error.value();
  if (error) fail_on_file("create", target_.folder);
  const int descriptor = lock_.emplace(stage_, O_RDONLY | O_DIRECTORY | O_NOFOLLOW).descriptor();
  const bool held = ::flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  // The run that held the lock may have just renamed the staging directory to the target.
  struct stat locked {};
  struct stat named {};
  if (held || ::fstat(descriptor, &locked) != 0 || ::lstat(stage_.c_str(), &named) != 0 ||
      locked.st_ino != named.st_ino) {
    fail("another run is writing {}; wait for it, or name another --output",
         printable(target_.folder.string()));
  }
}

// Release 0.1.0 copied arbitrary files into the staging directory, so a resumed run keeps only the
// files that belong to a model.
void OutputFolder::clear_stage(bool keeps_state) const {
  if (!keeps_state && has_saved_state(stage_)) erase_path(workshop() / kSavedState);
  const std::vector<fs::path> entries(fs::directory_iterator(stage_), {});
  for (const fs::path& entry : entries) {
    const std::string name = entry.filename();
    const bool is_state = name == kWorkshop || is_result_file(name);
    if (!(keeps_state && is_state) && !(claim_.resume && name.starts_with(kOverwriteMark)))
      erase_path(entry);
  }
}

void OutputFolder::admit() const {
  if (claim_.overwrite || (claim_.resume ? !target_.holds_result() : target_.is_empty())) return;
  const char* kind = claim_.contents == Contents::model ? "model" : "adapter";
  const std::string shown = printable(target_.folder.string());
  if (!claim_.resume) fail("{} exists; pass --overwrite to replace the {} in it", shown, kind);
  fail("--resume: {} holds a finished {}; pass --overwrite to replace it", shown, kind);
}

OutputFolder::~OutputFolder() {
  std::error_code ignored;
  if (lock_ && !holds_work(stage_)) fs::remove_all(stage_, ignored);
}

bool OutputFolder::resumes_overwrite(const Json& job) const {
  return is_there(stage_ / (std::string(kOverwriteMark) + digest_of_job(job)));
}

bool OutputFolder::has_finished(const Json& job) const {
  if (!is_there(target_.folder / kRecord) || !fs::exists(target_.folder / target_.config))
    return false;
  const Json record = read_record(target_.folder);
  return JsonField(record, kRecord)["job"].string() == digest_of_job(job);
}

std::optional<Json> OutputFolder::begin(const Json& job, bool continues) {
  job_ = digest_of_job(job);
  std::optional<Json> report;
  if (has_finished(job)) {
    const Json record = read_record(target_.folder);
    const JsonField saved = JsonField(record, kRecord)["report"];
    report = saved.given() ? saved.json() : Json();
    erase_path(stage_);
    unfinished_.reset();
    lock_.reset();
  } else {
    claim_.overwrite |= continues || resumes_overwrite(job);
    admit();
    if (claim_.overwrite && !continues) make_folders(stage_ / (std::string(kOverwriteMark) + job_));
  }
  if (is_there(target_.folder / kRecord)) erase_path(target_.folder / kRecord);
  return report;
}

fs::path OutputFolder::workshop() const {
  return stage_ / kWorkshop;
}

void OutputFolder::save_state(std::string_view text) {
  const auto whole = RemoveOnSignal::defer_removal();
  write_file(workshop() / kSavedState, text);
  unfinished_.reset();
}

void OutputFolder::limit_permissions(const fs::path& file, const std::string& name) const {
  restrict_permissions(file, claim_.source / name);
  restrict_permissions(file, target_.folder / name);
  if (!name.ends_with(".safetensors")) return;
  std::vector<fs::path> others = claim_.inputs;
  for (const fs::path& folder : {claim_.source, target_.folder}) {
    std::error_code absent;
    others.insert(others.end(), fs::directory_iterator(folder, absent), {});
  }
  for (const fs::path& other : others) {
    if (other.extension() == ".safetensors") restrict_permissions(file, other);
  }
}

void OutputFolder::deliver(const fs::path& folder, const std::string& name) const {
  for (const std::string& file : result_files(folder)) limit_permissions(folder / file, file);
  sync_folder(folder);
  const auto whole = RemoveOnSignal::defer_removal();
  make_folders(target_.folder);
  move_path(folder, target_.folder / name);
  sync_folder(target_.folder);
}

void OutputFolder::discard(const std::string& name) const {
  const fs::path bin = stage_ / ".discarded";
  const auto whole = RemoveOnSignal::defer_removal();
  if (is_there(bin)) erase_path(bin);
  if (!is_there(target_.folder / name)) return;
  move_path(target_.folder / name, bin);
  erase_path(bin);
}

void OutputFolder::commit(const Result& result) {
  std::map<std::string, std::string> origins;
  for (const auto& [inside, part] : result.parts) {
    for (const std::string& file : result_files(part)) {
      if (is_result_file(file))
        origins[fs::path(inside) / file] = (part / file).lexically_relative(stage_);
    }
  }
  for (const std::string& file : result_files(stage_)) origins[file] = file;
  for (const auto& [name, origin] : origins) limit_permissions(stage_ / origin, name);
  Json::Array inputs;
  for (const fs::path& input : claim_.inputs) {
    if (!input.empty() && is_utf8(fs::absolute(input).native()))
      inputs.emplace_back(fs::absolute(input).native());
  }
  // The work directory has the mode that a new folder gets here. The source folder's mode limits
  // it, because a private folder may hold world-readable files.
  std::error_code unknown;
  const fs::perms allowed = fs::status(claim_.source, unknown).permissions() | fs::perms::owner_all;
  const auto mode =
      static_cast<int>(fs::status(workshop()).permissions() & (allowed | fs::perms::set_gid));
  const Json record = Json::Object{{"version", kRecordVersion},
                                   {"job", job_},
                                   {"report", result.report},
                                   {"config", target_.config},
                                   {"overwrite", claim_.overwrite},
                                   {"mode", mode},
                                   {"inputs", std::move(inputs)},
                                   {"files", Json::Object(origins.begin(), origins.end())},
                                   {"discarded", Json::array_of(result.discarded)}};
  const auto whole = RemoveOnSignal::defer_removal();
  write_file(stage_ / kRecord, record.dump());
  unfinished_.reset();
  sync_folder(stage_);
  publish(record);
  erase_path(target_.folder / kRecord);
}

// Every step here can be repeated.
void OutputFolder::publish(Json record) {
  const auto whole = RemoveOnSignal::defer_removal();
  const auto kept = [&](const std::exception& error) {
    return fmt::format(
        "{}. The finished result is kept in {}; the same command with --resume "
        "delivers it",
        error.what(), printable(stage_.string()));
  };
  try {
    move_into_target(record);
  } catch (const InputError& error) {
    throw InputError(kept(error));
  } catch (const std::exception& error) {
    throw IoError(kept(error));
  }
  lock_.reset();
}

void OutputFolder::move_into_target(Json& record) const {
  const fs::path& folder = target_.folder;
  const JsonField root(record, printable((stage_ / kRecord).string()));
  std::vector<std::string> files;
  for (const auto& [name, origin] : root["files"].members()) {
    const fs::path from = stage_ / checked_name(origin.string());
    const fs::path to = stage_ / files.emplace_back(checked_name(name));
    if (from != to && is_there(from)) {
      make_folders(to.parent_path());
      move_path(from, to);
    }
    // The user has removed a part of the result, so the rest is of no use.
    if (!is_there(to) && !(root["fresh"].given() && fs::exists(folder / name))) {
      erase_path(stage_ / kRecord);
      return erase_path(stage_);
    }
  }
  const std::vector<fs::path> entries(fs::directory_iterator(stage_), {});
  for (const fs::path& entry : entries) {
    const std::string name = entry.filename();
    if (name.starts_with('.') && name != kRecord && name != FolderSwap::kLinks) erase_path(entry);
  }
  std::error_code unsupported;
  fs::permissions(stage_, static_cast<fs::perms>(root["mode"].integer(0, 07777)), unsupported);
  sync_folder(stage_);
  if (!is_there(folder) && ::rename(stage_.c_str(), folder.c_str()) == 0)
    return sync_folder(folder.parent_path());

  // The lists of new and removed files are saved once, because the swap changes what the target
  // holds.
  const std::string config = checked_name(root["config"].string());
  if (!root["fresh"].given()) {
    OutputTarget target{folder, config};
    for (const JsonField& input : root["inputs"].items())
      target.inputs.emplace_back(input.string());
    const FolderSwap swap =
        target.swap_for(stage_, files, root["overwrite"].boolean() || claim_.overwrite);
    record.set("fresh", Json::array_of(swap.fresh));
    record.set("retired", Json::array_of(swap.retired));
    write_file(stage_ / kRecord, record.dump());
  }
  FolderSwap{stage_, folder, checked_names(root["fresh"]), checked_names(root["retired"]), config}
      .run();
  for (const std::string& name : checked_names(root["discarded"])) discard(name);
  move_path(stage_ / kRecord, folder / kRecord);
  erase_path(stage_);
}

}  // namespace shardfit
