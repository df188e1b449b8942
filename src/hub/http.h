#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "hub/reply.h"
#include "hub/url.h"
#include "shardfit/error.h"

namespace shardfit::hub {

/// A failure that may pass: no connection, a stall, a reply cut short.
class NetworkError : public IoError {
 public:
  using IoError::IoError;
};

struct Request {
  Url url;
  std::vector<std::string> headers;
  /// The longest wait for the reply, and then for each next byte of its body.
  std::chrono::seconds timeout;
  /// Takes the pieces of a successful reply's body, and returns false to cut the rest off.
  /// A request without it is a HEAD.
  std::function<bool(const Reply&, std::string_view)> receive;
};

/// Sends one request at a time over connections that it keeps. It follows no redirect.
class Http {
 public:
  Http();
  Reply send(const Request& request);

 private:
  std::unique_ptr<void, void (*)(void*)> curl_;
  std::string deferred_bundle_;
};

}  // namespace shardfit::hub
