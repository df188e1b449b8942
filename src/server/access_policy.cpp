#include "server/access_policy.h"

#include <arpa/inet.h>
#include <openssl/crypto.h>

#include "base/error.h"
#include "base/strings.h"
#include "hub/checksum.h"

namespace shardfit::server {
namespace {

constexpr const char* kAnything = "*";

// Digests have a fixed length, so comparing them does not leak the key's length.
std::string digest_of_key(std::string_view key) {
  return hub::Digest(hub::Digest::Kind::sha256).update(key).hex();
}

struct Authority {
  std::string host;  ///< Lower case, without a trailing dot. An IPv6 address keeps its brackets.
  std::string port;
};

std::optional<Authority> parse_authority(std::string_view given) {
  constexpr size_t kLongest = 260;
  const std::string text = ascii_lower(given);
  const bool is_v6 = text.starts_with('[');
  size_t end = text.find_first_not_of(
      is_v6 ? "0123456789abcdef:." : "0123456789abcdefghijklmnopqrstuvwxyz.-_", is_v6 ? 1 : 0);
  if (is_v6 && (end == text.npos || text[end++] != ']')) return std::nullopt;
  Authority authority{text.substr(0, end)};
  if (end < text.size()) {
    authority.port = text.substr(end + 1);
    if (text[end] != ':' || authority.port.find_first_not_of("0123456789") != text.npos)
      return std::nullopt;
  }
  if (authority.host.ends_with('.')) authority.host.pop_back();
  if (authority.host.empty() || text.size() > kLongest) return std::nullopt;
  return authority;
}

/// Normalizes an origin to the form that browsers send, which omits the scheme's default port.
std::optional<std::string> parse_origin(std::string_view given) {
  if (given == "null") return "null";
  if (given.ends_with('/')) given.remove_suffix(1);
  const size_t separator = given.find("://");
  if (separator == 0 || separator == given.npos) return std::nullopt;
  const std::string scheme = ascii_lower(given.substr(0, separator));
  const std::optional<Authority> authority = parse_authority(given.substr(separator + 3));
  if (!authority ||
      scheme.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789+-.") != scheme.npos)
    return std::nullopt;
  const std::string& port = authority->port;
  const bool is_usual =
      port.empty() || (scheme == "http" && port == "80") || (scheme == "https" && port == "443");
  return fmt::format("{}://{}{}", scheme, authority->host, is_usual ? "" : ":" + port);
}

enum class HostKind { name, loopback, other_address };

HostKind kind_of_host(const std::string& host) {
  // Browsers never ask DNS for these names.
  if (host == "localhost" || host.ends_with(".localhost")) return HostKind::loopback;
  in_addr v4{};
  if (::inet_pton(AF_INET, host.c_str(), &v4) == 1)
    return host.starts_with("127.") ? HostKind::loopback : HostKind::other_address;
  if (!host.starts_with('[')) return HostKind::name;
  return host == "[::1]" ? HostKind::loopback : HostKind::other_address;
}

}  // namespace

AccessPolicy::AccessPolicy(const ServeOptions& options, const Address& address)
    : address_(address) {
  if (!options.api_key.empty()) {
    if (trim(options.api_key).empty()) fail("--api-key is only white space");
    key_digest_ = digest_of_key(trim(options.api_key));
  }
  for (const std::string& name : options.allow_host) {
    const std::optional<Authority> authority = parse_authority(name);
    if (!authority && name != kAnything)
      fail("--allow-host: {} must be a name such as llm.example.com, or * for any", quote(name));
    hosts_.insert(authority ? authority->host : name);
  }
  // The server cannot know the names under which other machines reach it.
  if (hosts_.empty() && !address.is_loopback) hosts_.insert(kAnything);
  if (const auto own = parse_authority(options.host)) hosts_.insert(own->host);

  for (const std::string& text : options.allow_origin) {
    const std::optional<std::string> origin = parse_origin(text);
    if (!origin && text != kAnything) {
      fail(
          "--allow-origin: {} must be a scheme and a host, such as https://app.example.com or "
          "http://localhost:3000, or * for any",
          quote(text));
    }
    origins_.insert(origin.value_or(text));
  }
  for (const char* host : {"localhost", "127.0.0.1", "[::1]"}) {
    const auto own = parse_origin(fmt::format("http://{}:{}", host, address.port));
    if (own && address.is_loopback) origins_.insert(*own);
  }
}

// The port is not compared, because a tunnel or a container may change it.
bool AccessPolicy::allows_host(std::string_view header) const {
  if (hosts_.contains(kAnything)) return true;
  const std::optional<Authority> authority = parse_authority(header);
  if (!authority) return false;
  const HostKind kind = kind_of_host(authority->host);
  return hosts_.contains(authority->host) || kind == HostKind::loopback ||
         (kind == HostKind::other_address && !address_.is_loopback);
}

bool AccessPolicy::allows_origin(std::string_view header) const {
  const std::optional<std::string> origin = parse_origin(header);
  return origins_.contains(kAnything) || (origin && origins_.contains(*origin));
}

// Browsers always send Host, and Origin with every POST. Other clients need neither.
std::optional<std::string> AccessPolicy::rejection_reason(const HttpRequest& request) const {
  if (request.host && !allows_host(*request.host)) {
    return fmt::format("the host {} is not allowed; start the server with --allow-host for it",
                       quote(*request.host));
  }
  if (request.origin && !allows_origin(*request.origin)) {
    return fmt::format("the origin {} is not allowed; start the server with --allow-origin for it",
                       quote(*request.origin));
  }
  return std::nullopt;
}

bool AccessPolicy::has_key(const HttpRequest& request) const {
  constexpr std::string_view kScheme = "bearer ";
  const std::string_view header = request.authorization;
  if (key_digest_.empty()) return true;
  if (ascii_lower(header.substr(0, kScheme.size())) != kScheme) return false;
  const std::string given = digest_of_key(trim(header.substr(kScheme.size())));
  return CRYPTO_memcmp(given.data(), key_digest_.data(), given.size()) == 0;
}

std::string AccessPolicy::cors_headers(const HttpRequest& request) const {
  if (!request.origin || rejection_reason(request)) return "";
  const std::string lines =
      fmt::format("Access-Control-Allow-Origin: {}\r\nVary: Origin\r\n",
                  parse_origin(*request.origin) ? *request.origin : kAnything);
  if (!is_preflight(request)) return lines + "Access-Control-Expose-Headers: Retry-After\r\n";
  return fmt::format(
      "{}Access-Control-Allow-Methods: GET, HEAD, POST\r\nAccess-Control-Allow-Headers: {}\r\n"
      "Access-Control-Allow-Private-Network: true\r\nAccess-Control-Max-Age: 600\r\n",
      lines,
      request.preflight_headers.empty() ? "Authorization, Content-Type"
                                        : printable(request.preflight_headers));
}

}  // namespace shardfit::server
