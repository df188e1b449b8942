// An HTTP/1.1 server, and the interfaces through which it passes requests to a handler.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "server/lazy_text.h"
#include "server/memory.h"
#include "server/request_reader.h"

namespace shardfit::server {

struct Address {
  std::string host;
  int port = 0;
  bool is_loopback = false;
};

struct HttpResponse {
  int status = 200;
  LazyText body;
  const char* content_type = "application/json";
};

/// Sends the response to one client. Any thread may use a Reply, and no call blocks on the client.
class Reply {
 public:
  virtual ~Reply() = default;

  virtual void send(HttpResponse response) = 0;
  /// Sends the next part of a stream of server-sent events, instead of `send`. `events` may be
  /// empty.
  virtual void stream(LazyText events, bool is_last) = 0;
  /// Whether the client has disconnected or was dropped.
  virtual bool is_abandoned() const = 0;
  /// Whether the client has so much unread output that generation should pause.
  virtual bool is_backed_up() const = 0;
};

/// All methods run on the network thread and must not block.
class HttpHandler {
 public:
  /// Checks a request before its body is read. Returning a response rejects the request.
  virtual std::optional<HttpResponse> precheck(const HttpRequest& request) = 0;
  /// Returns extra header lines for any response to `request`. Each line ends in CRLF.
  virtual std::string headers_for(const HttpRequest& request) = 0;
  virtual void handle(HttpRequest request, std::shared_ptr<Reply> reply) = 0;
  /// Builds the response for a protocol error, such as a malformed request or a timeout.
  virtual HttpResponse make_error(int status, std::string_view message) = 0;
  virtual void count_response(int status) = 0;

 protected:
  ~HttpHandler() = default;
};

/// Serves HTTP/1.1 on one thread. Reading from clients pauses while the request stages are at their
/// memory limits.
class HttpServer {
 public:
  /// Binds the port. `handler` and `stages` must outlive the server.
  HttpServer(const std::string& host, int port, HttpHandler& handler, RequestStages& stages);
  ~HttpServer();

  const Address& address() const;
  void start(const MemoryLimits& limits);
  /// Stops accepting connections, but keeps serving open ones. Any thread may call this.
  void close_port();
  /// Waits until all output is sent or `deadline` passes, then closes every connection.
  void stop(std::chrono::steady_clock::time_point deadline);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shardfit::server
