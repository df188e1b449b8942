#include "hub/source.h"

#include "base/error.h"
#include "base/file.h"
#include "base/strings.h"
#include "hub/folder_source.h"

namespace shardfit::hub {

std::unique_ptr<Source> open_source(const std::string& model, const std::string&, const Reporter&) {
  std::error_code unknown;
  if (!fs::is_directory(model, unknown)) fail("{} is not a folder", quote(model));
  return std::make_unique<FolderSource>(model);
}

void check_file_name(std::string_view file, std::string_view where) {
  for (const std::string_view part : split(file, '/')) {
    if (part.empty() || part == "." || part == ".." || part.find('\0') != part.npos) {
      fail("{}: the file name {} leads outside the model's folder", printable(where), quote(file));
    }
  }
}

}  // namespace shardfit::hub
