// Authorizes HTTP requests: the API key, the Host and Origin checks, and CORS.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "server/http.h"
#include "shardfit/server.h"

namespace shardfit::server {

/// Decides who may use the server. Any web page can make a visitor's browser send requests to this
/// machine, and the Origin check blocks those. A page could also read the responses through DNS
/// rebinding, and the Host check blocks that.
class AccessPolicy {
 public:
  /// Throws InputError for an invalid option. `address` is where the server listens.
  AccessPolicy(const ServeOptions& options, const Address& address);

  /// Returns why the request's Host or Origin is rejected, or nullopt if both are allowed.
  std::optional<std::string> rejection_reason(const HttpRequest& request) const;
  /// Whether the request has the right API key, or the server needs no key.
  bool has_key(const HttpRequest& request) const;
  /// Returns the CORS header lines for any response to `request`. Each line ends in CRLF.
  std::string cors_headers(const HttpRequest& request) const;

 private:
  bool allows_host(std::string_view header) const;
  bool allows_origin(std::string_view header) const;

  Address address_;
  std::string key_digest_;  // SHA-256 of the API key, or empty if there is no key.
  std::set<std::string> hosts_;
  std::set<std::string> origins_;
};

/// Whether this is a CORS preflight request. Browsers send those without the API key.
inline bool is_preflight(const HttpRequest& request) {
  return request.method == "OPTIONS" && request.origin;
}

}  // namespace shardfit::server
