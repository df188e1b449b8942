#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace shardfit::server {

struct Address {
  std::string host;
  int port = 0;
  bool is_loopback = false;
};

struct HttpRequest {
  std::string method;
  std::string path;  ///< Without the query.
  std::string authorization;
  std::string body;
};

struct HttpResponse {
  int status = 200;
  std::string body;
  const char* content_type = "application/json";
};

/// The way back to one client. Any thread may use it, and no call waits for the client.
class Reply {
 public:
  virtual ~Reply() = default;

  virtual void send(HttpResponse response) = 0;
  /// In place of that: the next part of a stream of server-sent events, which may be empty.
  virtual void stream(std::string events, bool is_last) = 0;
  /// The client has left, or was dropped.
  virtual bool is_abandoned() const = 0;
};

/// It is called on the network's thread, and must not wait.
class HttpHandler {
 public:
  /// Before the body is read. A response refuses the request.
  virtual std::optional<HttpResponse> screen(const HttpRequest& request) = 0;
  virtual void handle(HttpRequest request, std::shared_ptr<Reply> reply) = 0;
  /// For what HTTP itself refuses.
  virtual HttpResponse refusal(int status, std::string_view message) = 0;
  virtual void count_response(int status) = 0;

 protected:
  ~HttpHandler() = default;
};

/// HTTP/1.1 on one thread, for any number of connections.
class HttpServer {
 public:
  /// Takes the port. The handler must outlive this.
  HttpServer(const std::string& host, int port, HttpHandler& handler);
  ~HttpServer();

  const Address& address() const;
  void start();
  /// Gives what has been sent a moment to leave, and closes the port.
  void stop();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shardfit::server
