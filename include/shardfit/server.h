#pragma once

#include <memory>
#include <string>

namespace shardfit {

/// Each member is the command-line flag of the same name.
struct ServeOptions {
  std::string host = "127.0.0.1";
  int port = 8000;  ///< 0 takes any that is free.
  std::string api_key;
  std::string served_model_name;  ///< By default the model's folder or hub id.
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
  /// From any thread. Requests that are not done get status 503.
  void stop();

 private:
  friend class Model;
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shardfit
