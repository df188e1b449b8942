#pragma once

#include <array>
#include <atomic>
#include <boost/asio/ip/tcp.hpp>
#include <chrono>
#include <memory>

#include "server/http.h"

namespace shardfit::server {

/// One client's socket. A read is pending even while the answer is computed, so that a client that
/// leaves is noticed. Only the network's thread may use it; the others have a `Reply`.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  static constexpr std::chrono::milliseconds kTick{50};

  /// What all connections of a server have in common.
  struct Shared {
    HttpHandler& handler;
    Stages& stages;
    MemoryLimits limits;
    uint64_t requests_begun = 0;
    /// One unfinished request may pass the limit of `arriving`, so that some request always ends.
    uint64_t favored_request = 0;
    bool is_port_closed = false;
    std::array<char, 64 << 10> buffer{};
  };

  Connection(boost::asio::ip::tcp::socket socket, Shared& shared);

  void start();
  /// Once in every `kTick`. It drops a client that stalls, and reads on if there is room again.
  void tick();
  void close();

  bool is_closed() const { return is_closed_; }
  bool is_throttled() const { return is_throttled_; }
  bool has_output() const { return !is_closed_ && !sending_.empty(); }
  /// How long it has waited for its client to send or read a fair amount.
  std::chrono::milliseconds idle_time() const { return idle_time_; }
  /// The place of the request that is partly received, in the order of arrival. Else zero.
  uint64_t unfinished_request() const { return unfinished_request_; }

 private:
  class PostedReply;
  enum class Phase { request, answer, closing };

  void await_input();
  void receive();
  /// How many bytes the limits let it read now.
  size_t readable_bytes() const;
  void parse();
  void take_head();
  void take_request();
  void refuse(HttpResponse response);
  void forget_input();

  void send(HttpResponse response);
  void stream(LazyText events, bool is_last);
  /// Without a length, the body goes in chunks or ends with the connection.
  void begin_response(int status, std::string_view type, std::optional<size_t> length);
  void write(LazyText body, bool is_last);
  std::string next_piece();
  void write_more();
  void end_answer();

  void count_output();
  void count_progress(size_t bytes);
  void restart_clock();

  boost::asio::ip::tcp::socket socket_;
  Shared& shared_;
  std::atomic<bool> is_closed_ = false;
  Phase phase_ = Phase::request;
  std::chrono::milliseconds idle_time_{0};
  size_t progress_ = 0;  // Since `idle_time_` was last zero.

  RequestReader reader_;
  MemoryPool::Share input_share_;
  uint64_t unfinished_request_ = 0;
  bool awaits_input_ = false;
  bool is_throttled_ = false;  // Input is ready, but the limits leave no room for it.
  bool owes_continue_ = false;

  bool keeps_alive_ = false;
  bool knows_chunks_ = true;
  bool wants_body_ = true;
  bool is_streaming_ = false;
  bool is_chunked_ = false;
  bool is_answered_ = false;
  std::string more_headers_;
  std::string unsent_head_;
  LazyText unsent_;
  std::string sending_;
  size_t sent_ = 0;
  MemoryPool::Share output_share_;
  std::atomic<uint64_t> backlog_ = 0;  // With what is still on its way from other threads.
};

}  // namespace shardfit::server
