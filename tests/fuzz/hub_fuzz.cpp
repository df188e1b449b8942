// Fuzzes the parsing of hub responses. The input is a status line and then one header per line.
// Each header value is also validated as a name.

#include <cstdlib>
#include <filesystem>

#include "base/strings.h"
#include "hub/http.h"
#include "hub/names.h"
#include "hub/response.h"

namespace {

using namespace shardfit;

void require(bool holds) {
  if (!holds) std::abort();
}

void check_name(const std::string& name) {
  if (hub::is_hash(name) || hub::is_repo_id(name)) require(hub::is_safe_relative_path(name));
  if (hub::is_safe_relative_path(name)) {
    require((std::filesystem::path("/model") / name).lexically_normal() == "/model/" + name);
  }
}

void check_location(const std::string& location) {
  const hub::Url base{"https://hub.test/org/model", "https://hub.test"};
  const auto url = hub::Url::parse(location, &base);
  if (!url) return;
  require(url->origin.starts_with("http://") || url->origin.starts_with("https://"));
  // libcurl parses the text again to connect, and must not find another host in it.
  const auto again = hub::Url::parse(url->text);
  if (again && url->origin == base.origin) require(again->origin == base.origin);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const auto lines = split({reinterpret_cast<const char*>(data), size}, '\n');
  hub::Response reply{static_cast<int>(parse_integer(lines.front()).value_or(200))};
  for (const std::string_view line : lines) {
    const size_t colon = line.find(':');
    if (colon == line.npos) continue;
    reply.headers.emplace(line.substr(0, colon), line.substr(colon + 1));
    check_name(std::string(trim(line.substr(colon + 1))));
  }
  check_name(std::string(reply.etag()));
  if (reply.is_redirect()) check_location(std::string(reply.header("location")));
  if (const auto extent = reply.content_range())
    require(extent->begin <= extent->file_size.value_or(INT64_MAX));
  if (const auto wait = reply.retry_after()) require(wait->count() >= 0);
  require(reply.file_size().value_or(0) <= INT64_MAX);
  return 0;
}
