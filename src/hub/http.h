// URLs and a small blocking HTTP client, on top of libcurl.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "hub/response.h"
#include "shardfit/error.h"

namespace shardfit::hub {

/// An http or https URL. libcurl both parses the URL and connects to it, so a check of the host
/// always sees the host that is contacted.
struct Url {
  std::string text;
  /// Scheme, host and port. Messages may show the origin. They must not show `text`, which can
  /// contain a password or a signature.
  std::string origin;

  /// Returns nullopt for a malformed URL or another scheme. `reference` may be relative to `base`.
  static std::optional<Url> parse(const std::string& reference, const Url* base = nullptr);
};

/// Percent-encodes one segment of a path.
std::string url_escape(std::string_view segment);

/// A failure that is worth retrying: no connection, a timeout, a truncated response, or an HTTP
/// status such as 429 or 503.
class NetworkError : public IoError {
 public:
  explicit NetworkError(const std::string& message, std::optional<std::chrono::seconds> delay = {})
      : IoError(message), retry_after(delay) {}

  std::optional<std::chrono::seconds> retry_after;  ///< The delay that the server asks for.
};

struct Request {
  Url url;
  std::vector<std::string> headers;
  /// The longest wait for the response, and then between bytes of its body.
  std::chrono::seconds timeout;
  /// Receives each chunk of a successful response's body, and returns false to stop the transfer.
  /// The request is a GET if this is set, and a HEAD otherwise.
  std::function<bool(const Response&, std::string_view)> receive;
};

/// Sends one request at a time and reuses connections. It does not follow redirects.
class HttpSession {
 public:
  HttpSession();
  Response send(const Request& request);

 private:
  std::unique_ptr<void, void (*)(void*)> curl_;
  std::string deferred_bundle_;
};

}  // namespace shardfit::hub
