#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "shardfit/error.h"

namespace shardfit::server {

struct HttpRequest {
  std::string method;
  std::string path;  ///< Without the query.
  std::optional<std::string> host;
  std::optional<std::string> origin;
  std::string authorization;
  std::string preflight_headers;  ///< The value of Access-Control-Request-Headers.
  bool keeps_alive = false;
  bool knows_chunks = true;
  bool expects_continue = false;
  std::string body;
};

/// Bytes that are no HTTP request, or one past a limit.
class HttpError : public InputError {
 public:
  HttpError(int code, const std::string& message) : InputError(message), status(code) {}

  int status;
};

/// Cuts one connection's bytes into requests. Its memory grows only with the bytes that it is
/// given, whatever length a request announces.
class RequestReader {
 public:
  enum class Step { needs_more, head, whole };

  explicit RequestReader(uint64_t body_limit);
  ~RequestReader();

  void add(std::string_view bytes) { input_ += bytes; }
  /// Reads on, and says what `request` now has. After `whole`, `take` must come next.
  Step next();
  const HttpRequest& request() const { return request_; }
  HttpRequest take();
  /// Drops all that it holds.
  void clear();

  /// The memory that it holds.
  uint64_t bytes() const;
  /// The size of the whole request, as far as it is known.
  uint64_t expected_bytes() const;

 private:
  struct Parser;

  Step read_head();
  Step read_body();
  void consume(size_t bytes);

  uint64_t body_limit_;
  std::string input_;
  uint64_t head_bytes_ = 0;
  std::unique_ptr<Parser> parser_;  // From the end of the head on.
  HttpRequest request_;
};

}  // namespace shardfit::server
