// An incremental HTTP request parser, built on Boost.Beast.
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
  std::string path;  ///< Excludes the query string.
  std::optional<std::string> host;
  std::optional<std::string> origin;
  std::string authorization;
  std::string preflight_headers;  ///< The value of Access-Control-Request-Headers.
  bool keep_alive = false;
  bool supports_chunked = true;
  bool expects_continue = false;
  std::string body;
};

/// Thrown for a malformed HTTP request, or for a request that exceeds a limit.
class HttpError : public InputError {
 public:
  HttpError(int code, const std::string& message) : InputError(message), status(code) {}

  int status;
};

/// Splits one connection's bytes into requests. Memory grows only with the bytes received,
/// regardless of the Content-Length that a request declares.
class RequestReader {
 public:
  enum class ParseState { needs_more, head_done, complete };

  explicit RequestReader(uint64_t body_limit);
  ~RequestReader();

  void add(std::string_view bytes) { input_ += bytes; }
  /// Parses more input, and returns how much of `request()` is available. After `complete`, the
  /// caller must call `take` next.
  ParseState next();
  const HttpRequest& request() const { return request_; }
  HttpRequest take();
  /// Discards all buffered input and any partly parsed request.
  void clear();

  /// Returns the memory currently held.
  uint64_t bytes() const;
  /// Returns the size of the whole request, as far as it is known so far.
  uint64_t expected_bytes() const;

 private:
  struct Parser;

  ParseState read_head();
  ParseState read_body();
  void consume(size_t bytes);

  uint64_t body_limit_;
  std::string input_;
  uint64_t head_bytes_ = 0;
  std::unique_ptr<Parser> parser_;  // Null until the headers have been parsed.
  HttpRequest request_;
};

}  // namespace shardfit::server
