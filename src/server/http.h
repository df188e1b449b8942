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

/// The way back to one client. Any thread may use it, and no call waits for the client.
class Reply {
 public:
  virtual ~Reply() = default;

  virtual void send(HttpResponse response) = 0;
  /// In place of that: the next part of a stream of server-sent events, which may be empty.
  virtual void stream(LazyText events, bool is_last) = 0;
  /// The client has left, or was dropped.
  virtual bool is_abandoned() const = 0;
  /// The client is so far behind that the stream should wait for it.
  virtual bool is_backed_up() const = 0;
};

/// It is called on the network's thread, and must not wait.
class HttpHandler {
 public:
  /// Before the body is read. A response refuses the request.
  virtual std::optional<HttpResponse> screen(const HttpRequest& request) = 0;
  /// Lines for the head of any response to the request, each with its CRLF.
  virtual std::string headers_for(const HttpRequest& request) = 0;
  virtual void handle(HttpRequest request, std::shared_ptr<Reply> reply) = 0;
  /// For what HTTP itself refuses.
  virtual HttpResponse refusal(int status, std::string_view message) = 0;
  virtual void count_response(int status) = 0;

 protected:
  ~HttpHandler() = default;
};

/// HTTP/1.1 on one thread. It reads from clients only as fast as the stages have room.
class HttpServer {
 public:
  /// Takes the port. The handler and the stages must outlive this.
  HttpServer(const std::string& host, int port, HttpHandler& handler, Stages& stages);
  ~HttpServer();

  const Address& address() const;
  void start(const MemoryLimits& limits);
  /// From any thread. Connections that are open go on.
  void close_port();
  /// Waits until all output has left or the deadline has passed, and closes every connection.
  void stop(std::chrono::steady_clock::time_point deadline);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shardfit::server
