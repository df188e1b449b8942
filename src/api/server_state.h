// The private state of the public `Server`, which `Model::serve` also uses.
#pragma once

#include "server/service.h"
#include "shardfit/server.h"

namespace shardfit {

struct Server::State {
  explicit State(const ServeOptions& given) : options(given), service(given) {}

  ServeOptions options;
  server::Service service;
};

}  // namespace shardfit
