// Keeps single-file outputs, such as `plan --html`, from overwriting files by accident.
#include "api/files_loader.h"
#include "base/error.h"
#include "base/strings.h"
#include "checkpoint/writer/file_names.h"
#include "cli/invocation.h"

namespace shardfit::cli {
namespace {

bool is_model_file_name(std::string_view name) {
  return is_model_file(name) || is_side_file(name) || name == kRecipeFile;
}

// The files of a cached model are symbolic links, so `path` may be the blob that one points to.
bool is_file_of(const fs::path& folder, const fs::path& path) {
  if (folder.empty()) return false;
  std::error_code unknown;
  const fs::path parent = fs::absolute(path).parent_path();
  if (is_model_file_name(path.filename().native()) && fs::equivalent(parent, folder, unknown))
    return true;
  for (const fs::path& inside : {fs::path(), fs::path(kTemplatesFolder)}) {
    for (const auto& entry : fs::directory_iterator(folder / inside, unknown)) {
      const std::string name = inside / entry.path().filename();
      if (is_model_file_name(name) && fs::equivalent(entry, path, unknown)) return true;
    }
  }
  return false;
}

// Shards are checked separately, because a safetensors index may give them any names.
bool is_shard_of(ModelFiles::State& files, const fs::path& path) {
  std::set<int> seen;
  std::error_code unknown;
  return std::ranges::any_of(files.checkpoint().tensors(), [&](const auto& entry) {
    return seen.insert(entry.second.shard).second &&
           fs::equivalent(files.checkpoint().file_of(entry.second), path, unknown);
  });
}

}  // namespace

void Invocation::check_output_file(std::string_view flag, const std::string& path,
                                   bool overwrite) const {
  if (path.empty()) fail("{} is '', but must name a file", flag);
  ModelFiles::State& files = FilesLoader(files_).files();
  std::error_code unknown;
  const bool exists = fs::exists(path, unknown);
  if (is_file_of(files.source().folder(), path) || (exists && is_shard_of(files, path)) ||
      is_file_of(adapter(), path) || is_file_of(arguments_.finetune.teacher, path)) {
    fail("{} {} is one of the model's own files; name another", flag, printable(path));
  }
  if (exists && !overwrite) fail("{} exists; pass --overwrite to replace it", printable(path));
}

}  // namespace shardfit::cli
