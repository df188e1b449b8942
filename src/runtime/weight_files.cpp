#include "runtime/weight_files.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <random>

#include "base/error.h"
#include "base/strings.h"
#include "plan/footprint.h"
#include "plan/staging.h"
#include "shardfit/size.h"

namespace shardfit {
namespace {

constexpr const char* kFolderVariable = "SHARDFIT_SPILL_DIR";

// A file in memory would escape the budget that sent the weights to disk.
bool is_writable_disk(const fs::path& folder) {
  struct statfs system {};
  return ::statfs(folder.c_str(), &system) == 0 && system.f_type != TMPFS_MAGIC &&
         system.f_type != RAMFS_MAGIC && ::access(folder.c_str(), W_OK | X_OK) == 0;
}

fs::path spill_folder() {
  if (const auto given = environment(kFolderVariable)) {
    if (is_writable_disk(*given)) return *given;
    fail("{} is {}, which is not a writable folder on a disk", kFolderVariable, quote(*given));
  }
  const fs::path cache =
      environment("XDG_CACHE_HOME").value_or(environment("HOME").value_or("") + "/.cache");
  for (const fs::path& folder : {cache, cache.parent_path(), fs::path("/var/tmp")}) {
    if (is_writable_disk(folder)) return folder;
  }
  fail<IoError>("weights that are converted and offloaded need a folder on a disk; name one in {}",
                kFolderVariable);
}

File open_spill_file(uint64_t bytes) {
  const fs::path folder = spill_folder();
  File file(folder / fmt::format("shardfit-spill-{:08x}", std::random_device()()),
            O_RDWR | O_CREAT | O_EXCL);
  fs::remove(file.path());
  if (const uint64_t room = fs::space(folder).available; room < bytes) {
    fail<IoError>(
        "the offloaded weights need {} in {}, where {} is free; name another folder in {}",
        format_size(bytes), printable(folder.string()), format_size(room), kFolderVariable);
  }
  return file;
}

}  // namespace

WeightFiles::WeightFiles(const Description& model, const Assignment& homes,
                         std::vector<File> shards)
    : model_(model), files_(std::move(shards)) {
  uint64_t bytes = 0;
  for (const ParameterId id : spilled_weights(model, homes)) {
    spill_offsets_[id] = bytes;
    bytes += model.parameters[id].count() * stride_of(model.parameters[id]);
  }
  if (bytes > 0) files_.push_back(open_spill_file(bytes));
}

StoredRange WeightFiles::find(ParameterId id, Plane plane, int64_t expert) const {
  const Parameter& parameter = model_.parameters[id];
  if (is_spilled(id)) {
    return {static_cast<int>(files_.size()) - 1,
            spill_offsets_.at(id) + expert * stride_of(parameter) + parameter.matrix.offset(plane),
            parameter.matrix.bytes(plane)};
  }
  const Excerpt part = parameter.part();
  StoredRange range = parameter.source(expert).range_of(plane);
  range.offset +=
      part.whole.extent(plane, part.rows).begin + part.columns.begin * part.whole.element_bytes();
  range.bytes = parameter.matrix.bytes(plane);
  return range;
}

void WeightFiles::spill(ParameterId id, uint64_t offset, std::span<const std::byte> bytes) {
  File& file = files_.back();
  if (::lseek(file.descriptor(), static_cast<off_t>(spill_offsets_.at(id) + offset), SEEK_SET) <
      0) {
    fail_on_file("write", file.path());
  }
  file.write({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
}

}  // namespace shardfit
