// A small blocking HTTP client on top of libcurl.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "hub/response.h"
#include "hub/url.h"
#include "shardfit/error.h"

namespace shardfit::hub {

/// A failure that is worth retrying: no connection, a timeout or a truncated response.
class NetworkError : public IoError {
 public:
  using IoError::IoError;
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
