// Parsing of the HTTP response headers that the hub sends: ETag, size, range and rate limit.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace shardfit::hub {

/// The offset of a response's body in the file, and the size of the whole file.
struct ContentRange {
  uint64_t begin = 0;
  std::optional<uint64_t> file_size;
};

/// All of a response is untrusted input.
struct Response {
  int status = 0;
  std::map<std::string, std::string, std::less<>> headers;  ///< By lower-case name.

  /// Returns an empty string if the header is missing.
  std::string_view header(std::string_view name) const;

  bool is_success() const { return status == 200 || status == 206; }
  bool is_redirect() const;
  /// Whether the same request may succeed later.
  bool is_transient() const;

  /// The file's ETag without its quotes, or empty.
  std::string_view etag() const;
  /// The file's size in bytes, in a response to HEAD.
  std::optional<uint64_t> file_size() const;
  /// Returns nullopt if a partial response has no valid Content-Range.
  std::optional<ContentRange> content_range() const;
  /// The delay that the server asks for in its RateLimit or Retry-After header.
  std::optional<std::chrono::seconds> retry_after() const;
};

}  // namespace shardfit::hub
