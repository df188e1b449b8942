#include "server/http.h"

#include <algorithm>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <thread>
#include <vector>

#include "base/error.h"
#include "server/connection.h"

namespace shardfit::server {

using boost::asio::ip::tcp;

struct HttpServer::State {
  State(HttpHandler& given, RequestStages& stages) : shared{given, stages, {std::nullopt, 0}} {}

  void accept() {
    if (is_accepting || !acceptor.is_open() || !has_room()) return;
    is_accepting = true;
    acceptor.async_accept([this](const boost::system::error_code& error, tcp::socket socket) {
      is_accepting = false;
      if (error == boost::asio::error::no_descriptors) drop_idlest();
      if (error) return;  // The next tick tries again.
      connections.emplace_back(std::make_shared<Connection>(std::move(socket), shared))->start();
      accept();
    });
  }

  bool has_room() {
    if (connections.size() < MemoryLimits::kConnections) return true;
    remove_closed();
    if (connections.size() == MemoryLimits::kConnections) drop_idlest();
    return connections.size() < MemoryLimits::kConnections;
  }

  // If all clients are active, new ones wait in the kernel's queue.
  void drop_idlest() {
    const auto idlest = std::ranges::max_element(connections, {}, &Connection::idle_time);
    if (idlest == connections.end() || (*idlest)->idle_time() < std::chrono::seconds(1)) return;
    (*idlest)->close();
    connections.erase(idlest);
  }

  void remove_closed() {
    std::erase_if(connections, [](const auto& connection) { return connection->is_closed(); });
  }

  // The oldest and the newest throttled request are favored in turn. No request waits forever, and
  // a new request does not have to wait behind many stalled uploads.
  void choose_favored_request() {
    std::optional<uint64_t> chosen;
    for (const auto& connection : connections) {
      const uint64_t place = connection->unfinished_request();
      if (place == 0) continue;
      if (place == shared.favored_request) return;
      if (connection->is_throttled() && (!chosen || (place > *chosen) == favors_newest))
        chosen = place;
    }
    if (!chosen) return;
    shared.favored_request = *chosen;
    favors_newest = !favors_newest;
  }

  void tick() {
    remove_closed();
    choose_favored_request();
    for (const auto& connection : connections) connection->tick();
    accept();
    if (deadline && (std::chrono::steady_clock::now() >= *deadline ||
                     std::ranges::none_of(connections, &Connection::has_output))) {
      for (const auto& connection : connections) connection->close();
      return context.stop();
    }
    timer.expires_after(Connection::kTick);
    timer.async_wait([this](const boost::system::error_code& cancelled) {
      if (!cancelled) tick();
    });
  }

  Connection::Shared shared;
  boost::asio::io_context context;
  tcp::acceptor acceptor{context};
  boost::asio::steady_timer timer{context};
  std::vector<std::shared_ptr<Connection>> connections;
  bool is_accepting = false;
  bool favors_newest = false;
  std::optional<std::chrono::steady_clock::time_point> deadline;
  Address address;
  std::thread thread;
};

HttpServer::HttpServer(const std::string& host, int port, HttpHandler& handler,
                       RequestStages& stages)
    : state_(std::make_unique<State>(handler, stages)) {
  check_in_range("--port", port, 0, UINT16_MAX);
  if (host.empty()) fail("--host is empty; 0.0.0.0 stands for every address");
  try {
    const auto found = tcp::resolver(state_->context)
                           .resolve(host, std::to_string(port), tcp::resolver::numeric_service);
    const auto v4 = std::find_if(found.begin(), found.end(), [](const auto& entry) {
      return entry.endpoint().address().is_v4();
    });
    state_->acceptor =
        tcp::acceptor(state_->context, (v4 != found.end() ? v4 : found.begin())->endpoint());
  } catch (const boost::system::system_error& error) {
    fail("cannot listen on {} port {} ({}); check --host and --port", quote(host), port,
         error.code().message());
  }
  const tcp::endpoint bound = state_->acceptor.local_endpoint();
  state_->address = {bound.address().to_string(), bound.port(), bound.address().is_loopback()};
}

HttpServer::~HttpServer() {
  stop({});
}

const Address& HttpServer::address() const {
  return state_->address;
}

void HttpServer::start(const MemoryLimits& limits) {
  state_->shared.limits = limits;
  state_->tick();
  state_->thread = std::thread([this] { state_->context.run(); });
}

void HttpServer::close_port() {
  boost::asio::post(state_->context, [this] {
    state_->shared.is_port_closed = true;
    state_->acceptor.close();
  });
}

void HttpServer::stop(std::chrono::steady_clock::time_point deadline) {
  if (!state_->thread.joinable()) return;
  close_port();
  boost::asio::post(state_->context, [this, deadline] { state_->deadline = deadline; });
  state_->thread.join();
}

}  // namespace shardfit::server
