// One HTTP connection: reads requests, writes responses, and applies backpressure and timeouts.
#pragma once

#include <array>
#include <atomic>
#include <boost/asio/ip/tcp.hpp>
#include <chrono>
#include <memory>

#include "server/http.h"

namespace shardfit::server {

/// One client's socket. A read stays pending while the response is computed, so that a disconnect
/// is noticed. Only the network thread may use this class. Other threads go through a `Reply`.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  static constexpr std::chrono::milliseconds kTick{50};

  struct Shared {
    HttpHandler& handler;
    RequestStages& stages;
    MemoryLimits limits;
    uint64_t requests_begun = 0;
    /// The arrival number of the one request that may exceed the memory limit on `stages.arriving`.
    /// Without this exemption, partly received requests could fill the limit and none would
    /// complete.
    uint64_t favored_request = 0;
    bool is_port_closed = false;
    std::array<char, 64 << 10> buffer{};
  };

  Connection(boost::asio::ip::tcp::socket socket, Shared& shared);

  void start();
  /// Called once per `kTick`. Drops a stalled client, and resumes a throttled read if memory is
  /// available.
  void tick();
  void close();

  bool is_closed() const { return is_closed_; }
  bool is_throttled() const { return is_throttled_; }
  bool has_output() const { return !is_closed_ && !sending_.empty(); }
  /// Returns how long the client has stalled. Sending or reading 16 KiB resets the time.
  std::chrono::milliseconds idle_time() const { return idle_time_; }
  /// Returns the arrival number of the partly received request, or 0 if there is none.
  uint64_t unfinished_request() const { return unfinished_request_; }

 private:
  class PostedReply;
  enum class Phase { request, response, closing };

  void await_input();
  void receive();
  /// Returns how many bytes the memory limits allow this connection to read.
  size_t readable_bytes() const;
  void parse();
  void take_head();
  void take_request();
  void refuse(HttpResponse response);
  void discard_input();

  void send(HttpResponse response);
  void stream(LazyText events, bool is_last);
  /// Without `length`, the body uses chunked encoding or ends when the connection closes.
  void begin_response(int status, std::string_view type, std::optional<size_t> length);
  void write(LazyText body, bool is_last);
  std::string next_piece();
  void write_more();
  void end_response();

  void count_output();
  void count_progress(size_t bytes);
  void reset_idle_time();

  boost::asio::ip::tcp::socket socket_;
  Shared& shared_;
  std::atomic<bool> is_closed_ = false;
  Phase phase_ = Phase::request;
  std::chrono::milliseconds idle_time_{0};
  size_t progress_ = 0;  // Bytes transferred since `idle_time_` was last reset.

  RequestReader reader_;
  MemoryCounter::Reservation input_reservation_;
  uint64_t unfinished_request_ = 0;
  bool awaits_input_ = false;
  bool is_throttled_ = false;  // Input is ready, but the limits leave no room for it.
  bool owes_continue_ = false;

  bool keep_alive_ = false;
  bool supports_chunked_ = true;
  bool wants_body_ = true;
  bool is_streaming_ = false;
  bool is_chunked_ = false;
  bool is_response_complete_ = false;
  std::string more_headers_;
  std::string unsent_head_;
  LazyText unsent_;
  std::string sending_;
  size_t sent_ = 0;
  MemoryCounter::Reservation output_reservation_;
  // Unsent bytes, including those that other threads have posted but not yet delivered.
  std::atomic<uint64_t> backlog_ = 0;
};

}  // namespace shardfit::server
