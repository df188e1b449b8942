#include "checkpoint/writer/output_target.h"

#include <algorithm>
#include <cerrno>

#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"
#include "checkpoint/formats/adapter_files.h"
#include "checkpoint/writer/file_names.h"

namespace shardfit {
namespace {

/// Lists a folder without shardfit's own hidden entries. A missing folder gives an empty list.
std::vector<std::string> names_in(const fs::path& folder) {
  std::error_code error;
  std::vector<std::string> names;
  if (!fs::is_directory(folder, error)) return names;
  for (const auto& entry : fs::directory_iterator(folder, error)) {
    std::string name = entry.path().filename();
    if (!name.starts_with('.') || name.find(".shardfit-") == std::string::npos)
      names.push_back(std::move(name));
  }
  errno = error.value();
  if (error) fail_on_file("list", folder);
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

/// Whether the folder holds a recipe with a training stage, in the form that shardfit saves.
bool has_training_recipe(const fs::path& folder) {
  if (!fs::is_regular_file(folder / kRecipeFile)) return false;
  const std::string recipe = ascii_lower(read_file(folder / kRecipeFile, limits::kIndexBytes));
  return recipe.find(R"("run_type": "train")") != std::string::npos;
}

/// The files that belong to the model or the adapter in a folder.
std::vector<std::string> old_result_files(const fs::path& folder) {
  std::vector<std::string> names = names_in(folder);
  for (const std::string& name : names_in(folder / kTemplatesFolder))
    names.push_back(fs::path(kTemplatesFolder) / name);
  std::erase_if(names,
                [](const auto& name) { return !is_model_file(name) && name != kRecipeFile; });
  // Without such a recipe, an adapter there is the result of another run.
  if (!has_training_recipe(folder)) return names;
  for (const std::string& name : names_in(folder / kAdapterFolder)) {
    if (is_model_file(name)) names.push_back(fs::path(kAdapterFolder) / name);
  }
  return names;
}

void check_not_folder(const fs::path& path) {
  if (fs::is_directory(fs::symlink_status(path)))
    fail("{} is a folder, where a file must go; move it away", printable(path.string()));
}

void check_kind(const OutputTarget& target) {
  const std::string display_path = printable(target.folder.string());
  if (!fs::is_directory(target.folder))
    fail("--output {} exists and is no folder; name another", display_path);
  if (target.config != kModelConfigFile && fs::exists(target.folder / kModelConfigFile)) {
    fail("--output {} holds a model, for which loaders would take the adapter; name another folder",
         display_path);
  }
  if (target.config == kModelConfigFile && fs::exists(target.folder / AdapterConfig::kFile)) {
    fail(
        "--output {} holds an adapter, which loaders would take for the model; name another folder",
        display_path);
  }
  for (const std::string& name : names_in(target.folder)) {
    if (is_model_file(name) || is_model_code(name)) check_not_folder(target.folder / name);
  }
}

}  // namespace

std::vector<std::string> result_files(const fs::path& folder) {
  std::vector<std::string> files;
  for (const std::string& name : names_in(folder)) {
    if (name.starts_with('.') || name.starts_with("checkpoint-")) continue;
    if (!fs::is_directory(folder / name)) files.push_back(name);
    for (const std::string& inner : result_files(folder / name))
      files.push_back(fs::path(name) / inner);
  }
  return files;
}

void OutputTarget::check(const fs::path& source) const {
  if (!fs::exists(fs::symlink_status(folder))) return;
  // The source's files may be links into the target folder.
  const auto is_in_target = [&](const std::string& name) {
    return !fs::is_directory(source / name) && is_within(source / name, folder);
  };
  if (fs::is_directory(folder) &&
      (is_within(source, folder) || std::ranges::any_of(names_in(source), is_in_target))) {
    fail("--output {} holds the model that is being read; name another folder",
         printable(folder.string()));
  }
  check_kind(*this);
}

bool OutputTarget::is_empty() const {
  return names_in(folder).empty();
}

bool OutputTarget::holds_result() const {
  return fs::exists(folder / config) || std::ranges::any_of(names_in(folder), is_weight_file);
}

FolderSwap OutputTarget::plan_swap(const fs::path& staging_dir,
                                   const std::vector<std::string>& files, bool overwrite) const {
  check_kind(*this);
  const auto is_input = [&](const std::string& name) {
    std::error_code unknown;
    return !fs::is_symlink(folder / name) &&
           std::ranges::any_of(inputs, [&](const fs::path& input) {
             return fs::equivalent(input, folder / name, unknown);
           });
  };
  FolderSwap swap{staging_dir, folder, {}, {}, config};
  if (holds_result()) swap.removed_files = old_result_files(folder);
  std::erase_if(swap.removed_files, is_input);
  std::vector<std::string> conflicts = swap.removed_files;
  for (const std::string& name : files) {
    const bool is_old = std::erase(swap.removed_files, name) > 0;
    if (!is_old && fs::exists(fs::symlink_status(folder / name))) {
      // A file that loaders do not read, such as a README, may be the user's own.
      if (is_model_document(name) || name == kRecipeFile) continue;
      check_not_folder(folder / name);
      conflicts.push_back(name);
    }
    swap.new_files.push_back(name);
  }
  if (!overwrite && !conflicts.empty()) {
    fail("{} is in the way; move it away, or pass --overwrite",
         printable((folder / conflicts.front()).string()));
  }
  return swap;
}

}  // namespace shardfit
