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
#include "checkpoint/side_files.h"
#include "shardfit/size.h"

namespace shardfit {
namespace {

constexpr std::string_view kStage = ".shardfit-partial";
constexpr const char* kWorkshop = ".workshop";
constexpr const char* kConfig = "config.json";

void check(const std::error_code& error, std::string_view action, const fs::path& path) {
  if (!error) return;
  errno = error.value();
  fail_on_file(action, path);
}

/// Absolute, without links and without a slash at its end.
fs::path resolved(const fs::path& path) {
  if (path.empty()) fail("--output must name a folder");
  std::error_code error;
  const fs::path full = fs::weakly_canonical(fs::absolute(path), error);
  check(error, "create", path);
  return full.has_filename() ? full : full.parent_path();
}

std::vector<fs::path> names_in(const fs::path& folder) {
  std::error_code error;
  std::vector<fs::path> names;
  for (const auto& entry : fs::directory_iterator(folder, error)) {
    if (!entry.path().native().ends_with(kStage)) names.push_back(entry.path().filename());
  }
  check(error, "list", folder);
  return names;
}

bool is_within(const fs::path& path, const fs::path& folder) {
  std::error_code unknown;
  for (fs::path above = fs::canonical(path, unknown); above.has_relative_path();
       above = above.parent_path()) {
    if (fs::equivalent(above, folder, unknown)) return true;
  }
  return false;
}

void check_existing(const fs::path& target, const OutputFolder::Claim& claim) {
  const fs::path& source = claim.source;
  const std::string shown = printable(target.string());
  if (!fs::is_directory(target)) fail("--output {} exists and is no folder; name another", shown);
  const bool is_model = claim.contents == OutputFolder::Contents::model;
  // The source's files may be links that lead there.
  const auto lies_there = [&](const fs::path& name) {
    return !fs::is_directory(source / name) && is_within(source / name, target);
  };
  if (is_within(source, target) || std::ranges::any_of(names_in(source), lies_there)) {
    fail("--output {} holds the model that is being read; name another folder", shown);
  }
  if (!claim.overwrite && !names_in(target).empty()) {
    fail("{} exists; pass --overwrite to replace the {} in it", shown,
         is_model ? "model" : "adapter");
  }
  if (!is_model && fs::exists(target / kConfig)) {
    fail("--output {} holds a model, for which loaders would take the adapter; name another folder",
         shown);
  }
  if (is_model && fs::exists(target / AdapterConfig::kFile)) {
    fail(
        "--output {} holds an adapter, which loaders would take for the model; name another folder",
        shown);
  }
}

void move(const fs::path& from, const fs::path& to) {
  if (::rename(from.c_str(), to.c_str()) != 0) fail_on_file("write", to);
}

void erase(const fs::path& path) {
  std::error_code error;
  fs::remove_all(path, error);
  check(error, "remove", path);
}

/// Some file systems cannot sync a folder, and lose nothing by that.
void sync_folder(const fs::path& folder) {
  try {
    File(folder, O_RDONLY | O_DIRECTORY).sync();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

// The files of a run that is resumed have holes.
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

OutputFolder::OutputFolder(const fs::path& target, const Claim& claim)
    : target_(resolved(target)), contents_(claim.contents) {
  if (std::error_code later; claim.appears_at_once) fs::create_directories(target_, later);
  exists_ = fs::exists(fs::symlink_status(target_));
  if (exists_) check_existing(target_, claim);
  // Inside an old folder, as that may be a mount point or the only place that can be written.
  const fs::path beside =
      target_.parent_path() / fmt::format(".{}{}", target_.filename().string(), kStage);
  stage_ = beside;
  if (exists_ && !has_saved_state()) stage_ = target_ / kStage;
  lock_stage();
  if (has_saved_state() && claim.resume) return;
  if (has_saved_state() && !claim.overwrite) {
    fail(
        "an unfinished run has saved its state in {}; pass --resume to go on, or --overwrite to "
        "start again",
        printable(stage_.string()));
  }
  unfinished_.emplace(stage_);
  for (const fs::path& name : names_in(stage_)) erase(stage_ / name);
}

void OutputFolder::lock_stage() {
  std::error_code error;
  fs::create_directories(stage_, error);
  check(error, "create", target_);
  const int descriptor = lock_.emplace(stage_, O_RDONLY | O_DIRECTORY | O_NOFOLLOW).descriptor();
  const bool held = ::flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  // The run that held it may have just renamed it to the target.
  struct stat locked {};
  struct stat named {};
  if (held || ::fstat(descriptor, &locked) != 0 || ::lstat(stage_.c_str(), &named) != 0 ||
      locked.st_ino != named.st_ino) {
    fail("another run is writing {}; wait for it, or name another --output",
         printable(target_.string()));
  }
}

OutputFolder::~OutputFolder() {
  std::error_code ignored;
  if (lock_ && !has_saved_state()) fs::remove_all(stage_, ignored);
}

fs::path OutputFolder::workshop() const {
  return stage_ / kWorkshop;
}

bool OutputFolder::has_saved_state() const {
  std::error_code unknown;
  return fs::exists(workshop() / kSavedState, unknown);
}

void OutputFolder::save_state(std::string_view text) {
  const auto whole = Unfinished::hold_off();
  write_file(workshop() / kSavedState, text);
  unfinished_.reset();
}

// Not fs::copy_file, which would pass on the read-only mode of a cached file.
void OutputFolder::copy(const fs::path& from, const fs::path& name) const {
  fs::create_directories((stage_ / name).parent_path());
  File source = File::open_to_read(from);
  File target(stage_ / name, O_WRONLY | O_CREAT | O_TRUNC);
  std::string buffer(256 * kKiB, '\0');
  while (const size_t count = source.read_some(buffer)) target.write({buffer.data(), count});
  target.sync();
}

void OutputFolder::adopt(const fs::path& folder) const {
  for (const fs::path& name : names_in(folder)) move(folder / name, stage_ / name);
}

void OutputFolder::commit() {
  const auto whole = Unfinished::hold_off();
  erase(workshop());
  if (exists_) {
    replace_model();
    sync_folder(target_);
    return;
  }
  sync_folder(stage_);
  move(stage_, target_);
  unfinished_.reset();
  lock_.reset();
  sync_folder(target_.parent_path());
}

// The old files step aside into the stage, and come back if any move fails.
void OutputFolder::replace_model() const {
  const std::vector<fs::path> old = names_in(target_);
  const std::vector<fs::path> fresh = names_in(stage_);
  const fs::path config = contents_ == Contents::model ? kConfig : AdapterConfig::kFile;
  const bool held_model =
      contents_ == Contents::model && (std::ranges::count(old, kConfig) > 0 ||
                                       std::ranges::any_of(old, is_weight_file, &fs::path::native));
  // A file of the same name that loaders do not read, such as a README, may be the user's own.
  const auto goes = [&](const fs::path& name) {
    if (std::ranges::count(fresh, name) == 0) return held_model && is_model_file(name.native());
    return name.native().starts_with("adapter") || is_model_file(name.native()) ||
           is_model_code(name.native());
  };
  const fs::path aside = stage_ / kStage;
  std::vector<std::pair<fs::path, fs::path>> moves;
  for (const fs::path& name : old) {
    if (!goes(name) || (is_model_code(name.native()) && fs::is_directory(target_ / name))) continue;
    moves.emplace(name == config ? moves.begin() : moves.end(), target_ / name, aside / name);
  }
  for (const fs::path& name : fresh) {
    const bool is_free = goes(name) || std::ranges::count(old, name) == 0;
    if (name != config && is_free) moves.emplace_back(stage_ / name, target_ / name);
  }
  moves.emplace_back(stage_ / config, target_ / config);

  erase(aside);
  fs::create_directory(aside);
  size_t done = 0;
  try {
    for (; done < moves.size(); ++done) move(moves[done].first, moves[done].second);
  } catch (const Error&) {
    while (done-- > 0) ::rename(moves[done].second.c_str(), moves[done].first.c_str());
    throw;
  }
}

}  // namespace shardfit
