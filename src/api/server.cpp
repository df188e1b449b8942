// Implements the public `Server`, a thin wrapper of `server::Service`.

#include "api/server_state.h"
#include "base/error.h"

namespace shardfit {

Server::Server(const ServeOptions& options) : state_(std::make_unique<State>(options)) {
  state_->options.port = state_->service.address().port;
}

Server::~Server() = default;

const ServeOptions& Server::options() const {
  return state_->options;
}

std::string Server::url() const {
  const server::Address& address = state_->service.address();
  const bool is_v6 = address.host.find(':') != std::string::npos;
  return fmt::format("http://{}:{}", is_v6 ? "[" + address.host + "]" : address.host, address.port);
}

bool Server::is_local() const {
  return state_->service.address().is_loopback;
}

void Server::drain() {
  state_->service.stop(std::chrono::seconds(state_->options.shutdown_timeout));
}

void Server::stop() {
  state_->service.stop({});
}

}  // namespace shardfit
