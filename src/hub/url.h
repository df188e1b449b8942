// URL parsing and percent-encoding.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace shardfit::hub {

/// An http or https URL. libcurl parses it, so the checked host is the host that is contacted.
struct Url {
  std::string text;
  /// Scheme, host and port. Unlike `text`, it has no password or signature, so messages may show
  /// it.
  std::string origin;

  /// Returns nullopt for a malformed URL or another scheme. `reference` may be relative to `base`.
  static std::optional<Url> parse(const std::string& reference, const Url* base = nullptr);
};

/// Percent-encodes one segment of a path.
std::string url_escape(std::string_view segment);

}  // namespace shardfit::hub
