#include "hub/source.h"

#include "base/error.h"
#include "base/file.h"
#include "base/strings.h"
#include "hub/folder_source.h"
#include "hub/hub_source.h"
#include "hub/names.h"

namespace shardfit::hub {

std::unique_ptr<Source> open_source(const std::string& model, const std::string& revision,
                                    const Reporter& reporter) {
  std::error_code error;
  const fs::file_status status = fs::status(model, error);
  if (fs::is_directory(status)) {
    if (!revision.empty()) {
      reporter.warn(fmt::format("{} is a folder, so the revision is ignored", quote(model)));
    }
    return std::make_unique<FolderSource>(model);
  }
  if (fs::exists(status)) {
    const fs::path folder = fs::path(model).parent_path();
    fail("{} is a file; give the model's folder, such as {}", quote(model),
         quote(folder.empty() ? "." : folder.string()));
  }
  if (!is_repo_id(model)) {
    fail(
        "{} is neither a folder ({}) nor a hub id, which has the form OWNER/NAME; check the "
        "spelling",
        quote(model), error.message());
  }
  if (!revision.empty() && !is_safe_relative_path(revision)) {
    fail("the revision {} is not the name of a branch, tag or commit", quote(revision));
  }
  return open_hub_source(model, revision.empty() ? "main" : revision, reporter);
}

void check_file_name(std::string_view file, std::string_view where) {
  if (is_safe_relative_path(file)) return;
  fail(
      "{}: the file name {} could lead outside the model's folder; it must be a plain relative "
      "path, without '..'",
      printable(where), quote(file));
}

}  // namespace shardfit::hub
