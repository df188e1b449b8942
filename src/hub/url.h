#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace shardfit::hub {

/// An http or https URL, as read by the parser that will also connect to it.
struct Url {
  std::string text;
  /// Scheme, host and port. Unlike `text`, it holds no password or signature, so it may be shown.
  std::string origin;

  /// Nothing if it is malformed or has another scheme. It may be relative to `base`.
  static std::optional<Url> parse(const std::string& reference, const Url* base = nullptr);
};

/// Percent-encodes one segment of a path.
std::string url_escape(std::string_view segment);

}  // namespace shardfit::hub
