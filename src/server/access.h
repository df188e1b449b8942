#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "server/http.h"
#include "shardfit/server.h"

namespace shardfit::server {

/// Who may use the server. Any web page can make its visitor's browser send requests to this
/// machine, and can read the answers by pointing its own DNS name at it. The Origin header gives
/// the first away, and the Host header the second.
class Access {
 public:
  /// A bad option is an InputError. `address` is where the server listens.
  Access(const ServeOptions& options, const Address& address);

  /// The reason why the request's Host or Origin is not allowed.
  std::optional<std::string> objection(const HttpRequest& request) const;
  bool has_key(const HttpRequest& request) const;
  /// The CORS headers of any response to the request, each with its CRLF.
  std::string cors_headers(const HttpRequest& request) const;

 private:
  bool allows_host(std::string_view header) const;
  bool allows_origin(std::string_view header) const;

  Address address_;
  std::string key_digest_;  // Empty without a key.
  std::set<std::string> hosts_;
  std::set<std::string> origins_;
};

/// A browser's question whether a page of another origin may send a request. It has no API key.
inline bool is_preflight(const HttpRequest& request) {
  return request.method == "OPTIONS" && request.origin;
}

}  // namespace shardfit::server
