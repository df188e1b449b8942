#include "hub/response.h"

#include "base/strings.h"

namespace shardfit::hub {
namespace {

std::optional<uint64_t> parse_count(std::string_view text) {
  const int64_t count = parse_integer(text).value_or(-1);
  return count < 0 ? std::nullopt : std::optional<uint64_t>(count);
}

/// The number after `key` in a header such as `"resolvers";r=0;t=55`.
std::optional<uint64_t> header_parameter(std::string_view header, std::string_view key) {
  for (const std::string_view part : split(header, ';')) {
    if (trim(part).starts_with(key)) return parse_count(trim(part).substr(key.size()));
  }
  return std::nullopt;
}

}  // namespace

std::string_view Response::header(std::string_view name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? std::string_view() : trim(found->second);
}

bool Response::is_redirect() const {
  return ((status >= 301 && status <= 303) || status == 307 || status == 308) &&
         !header("location").empty();
}

bool Response::is_transient() const {
  return header("x-error-code") != "EgressLimitReached" &&
         (status == 408 || status == 429 || status == 500 || (status >= 502 && status <= 504));
}

std::string_view Response::etag() const {
  std::string_view tag = header("x-linked-etag");
  if (tag.empty()) tag = header("etag");
  if (tag.starts_with("W/")) tag.remove_prefix(2);
  if (tag.starts_with('"')) tag.remove_prefix(1);
  if (tag.ends_with('"')) tag.remove_suffix(1);
  return tag;
}

std::optional<uint64_t> Response::file_size() const {
  if (const auto linked = parse_count(header("x-linked-size"))) return linked;
  return status == 200 ? parse_count(header("content-length")) : std::nullopt;
}

std::optional<ContentRange> Response::content_range() const {
  if (status == 200) return ContentRange{0, parse_count(header("content-length"))};
  // "bytes FIRST-LAST/SIZE". A star stands for an unknown size, or for the range in a refusal.
  constexpr std::string_view kUnit = "bytes ";
  const std::string_view range = header("content-range");
  if (!range.starts_with(kUnit)) return std::nullopt;
  const std::vector<std::string_view> parts = split(range.substr(kUnit.size()), '/');
  if (parts.size() != 2) return std::nullopt;
  const std::optional<uint64_t> size = parse_count(parts[1]);
  const auto begin = parts[0] == "*" ? size : parse_count(split(parts[0], '-').front());
  if (!begin || (size ? *begin > *size : parts[1] != "*")) return std::nullopt;
  return ContentRange{*begin, size};
}

std::optional<std::chrono::seconds> Response::retry_after() const {
  const std::string_view limit = header("ratelimit");
  const bool exhausted = status == 429 && header_parameter(limit, "r=") == 0U;
  const auto seconds =
      exhausted ? header_parameter(limit, "t=") : parse_count(header("retry-after"));
  if (!seconds) return std::nullopt;
  return std::chrono::seconds(*seconds);
}

}  // namespace shardfit::hub
