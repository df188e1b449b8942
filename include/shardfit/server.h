#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace shardfit {

/// Each member is the command-line flag of the same name.
struct ServeOptions {
  std::string host = "127.0.0.1";
  int port = 8000;  ///< 0 takes any that is free.
  std::string api_key;
  std::string served_model_name;          ///< By default the model's folder or hub id.
  std::vector<std::string> allow_origin;  ///< Web pages that may use the server; "*" for all.
  std::vector<std::string> allow_host;    ///< Names by which clients may reach it; "*" for all.
  std::optional<uint64_t> max_body_size;  ///< By default 2 MiB, and 16 bytes a token of context.
  int shutdown_timeout = 20;              ///< The seconds that `drain` leaves requests.
};

/// An OpenAI-compatible HTTP server. It takes its port at once, and accepts connections from
/// `Model::serve` on. It serves once.
class Server {
 public:
  explicit Server(const ServeOptions& options = {});
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server();

  const ServeOptions& options() const;  ///< With the port that was taken.
  std::string url() const;
  bool is_local() const;  ///< Only this machine can reach it.
  /// From any thread. It closes the port, and `Model::serve` returns once the accepted requests are
  /// answered. Those that are not done after `shutdown_timeout` get status 503.
  void drain();
  /// The same without waiting: requests that are not done get status 503.
  void stop();

 private:
  friend class Model;
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shardfit
