// The OpenAI-compatible HTTP server and its options.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace shardfit {

/// Each member corresponds to the command-line flag of the same name.
struct ServeOptions {
  std::string host = "127.0.0.1";
  int port = 8000;  ///< 0 picks any free port.
  std::string api_key;
  std::string served_model_name;          ///< Defaults to the model's folder or hub id.
  std::vector<std::string> allow_origin;  ///< Allowed CORS origins. "*" allows all.
  std::vector<std::string> allow_host;    ///< Allowed Host header names. "*" allows all.
  std::optional<uint64_t> max_body_size;  ///< Defaults to 2 MiB plus 16 bytes per token of context.
  int shutdown_timeout = 20;              ///< How long `drain` waits for requests, in seconds.
};

/// An OpenAI-compatible HTTP server. The constructor binds the port, and `Model::serve` starts
/// accepting connections. A Server can be passed to `Model::serve` only once.
class Server {
 public:
  explicit Server(const ServeOptions& options = {});
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server();

  /// Returns the options, with `port` set to the port that was bound.
  const ServeOptions& options() const;
  std::string url() const;
  bool is_local() const;  ///< Whether the server listens only on a loopback address.
  /// Shuts down gracefully. Any thread may call this. The port closes, and `Model::serve` returns
  /// once the accepted requests are answered. Requests that do not finish within `shutdown_timeout`
  /// get status 503.
  void drain();
  /// Like `drain`, but unfinished requests get status 503 immediately.
  void stop();

 private:
  friend class Model;
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shardfit
