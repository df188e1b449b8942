#include "base/python_json.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/file.h"
#include "base/strings.h"

namespace shardfit {
namespace {

constexpr std::string_view kTag = "__float__";

std::string with_constants_tagged(std::string_view text) {
  constexpr std::array<std::string_view, 3> kConstants = {"Infinity", "-Infinity", "NaN"};
  std::string tagged;
  bool in_string = false;
  while (!text.empty()) {
    const auto* constant = std::ranges::find_if(
        kConstants, [&](std::string_view word) { return !in_string && text.starts_with(word); });
    if (constant != kConstants.end()) {
      tagged += fmt::format(R"({{"{}": "{}"}})", kTag, *constant);
      text.remove_prefix(constant->size());
      continue;
    }
    if (text.front() == '"') in_string = !in_string;
    const std::string_view next = text.substr(0, text.front() == '\\' ? 2 : 1);
    tagged += next;
    text.remove_prefix(next.size());
  }
  return tagged;
}

}  // namespace

Json read_python_json(const std::filesystem::path& path, uint64_t limit) {
  return Json::parse(with_constants_tagged(read_file(path, limit)), printable(path.string()));
}

const std::string* python_constant(const Json& json) {
  const Json* word = json.find(kTag);
  return word != nullptr ? word->get_if<std::string>() : nullptr;
}

}  // namespace shardfit
