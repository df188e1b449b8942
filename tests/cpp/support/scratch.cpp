#include "support/scratch.h"

#include <cstdlib>
#include <fstream>

#include "base/file.h"
#include "base/strings.h"

namespace shardfit::test {
namespace {

void assign(const char* name, const std::optional<std::string>& value) {
  value ? ::setenv(name, value->c_str(), 1) : ::unsetenv(name);
}

}  // namespace

ScratchFolder::ScratchFolder() {
  std::string pattern = (fs::temp_directory_path() / "shardfit-test-XXXXXX").string();
  if (::mkdtemp(pattern.data()) == nullptr) fail_on_file("create", pattern);
  path_ = pattern;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

fs::path ScratchFolder::write(const std::string& name, std::string_view bytes) const {
  fs::path file = path_ / name;
  fs::create_directories(file.parent_path());
  std::ofstream(file, std::ios::binary) << bytes;
  return file;
}

ScopedVariable::ScopedVariable(const char* name, const std::optional<std::string>& value)
    : name_(name), previous_(environment(name)) {
  assign(name, value);
}

ScopedVariable::~ScopedVariable() {
  assign(name_, previous_);
}

}  // namespace shardfit::test
