#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace shardfit::hub {

/// Where a reply's body lies in the file.
struct Extent {
  uint64_t begin = 0;
  std::optional<uint64_t> file_size;
};

/// The status and headers of an HTTP reply. None of it is trusted.
struct Reply {
  int status = 0;
  std::map<std::string, std::string, std::less<>> headers;  ///< By lower-case name.

  /// Empty if there is no such header.
  std::string_view header(std::string_view name) const;

  bool is_success() const { return status == 200 || status == 206; }
  bool is_redirect() const;
  /// The same request may succeed later.
  bool is_transient() const;

  /// The file's ETag without its quotes, or empty.
  std::string_view etag() const;
  /// The file's size, in a reply to HEAD.
  std::optional<uint64_t> file_size() const;
  /// Nothing if a partial reply does not say what it holds.
  std::optional<Extent> extent() const;
  /// How long the server wants us to stay away.
  std::optional<std::chrono::seconds> retry_after() const;
};

}  // namespace shardfit::hub
