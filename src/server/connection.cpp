#include "server/connection.h"

#include <algorithm>
#include <boost/asio/post.hpp>
#include <boost/beast/http/status.hpp>
#include <utility>

#include "base/error.h"
#include "base/limits.h"

namespace shardfit::server {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;

constexpr size_t kWriteBytes = 64 * kKiB;
/// A response up to this size gets a Content-Length. A longer response is formatted while it is
/// sent.
constexpr size_t kSizedResponseBytes = 256 * kKiB;
constexpr uint64_t kBacklogBytes = 64 * kKiB;
/// By default the kernel would hold several MiB for each client that has stopped reading.
constexpr int kSocketBufferBytes = 256 * kKiB;
/// A client that transfers less than this counts as stalled, so that a trickle of bytes cannot hold
/// memory indefinitely.
constexpr size_t kProgressBytes = 16 * kKiB;
/// The shorter timeout for a stalled client whose memory is needed by other clients.
constexpr std::chrono::seconds kStallUnderPressure{2};

}  // namespace

class Connection::PostedReply final : public Reply {
 public:
  explicit PostedReply(std::shared_ptr<Connection> connection)
      : connection_(std::move(connection)) {}

  void send(HttpResponse response) override {
    const uint64_t bytes = response.body.bytes();
    post(bytes, [response = std::move(response)](Connection& self) mutable {
      self.send(std::move(response));
    });
  }
  void stream(LazyText events, bool is_last) override {
    const uint64_t bytes = events.bytes();
    post(bytes, [events = std::move(events), is_last](Connection& self) mutable {
      self.stream(std::move(events), is_last);
    });
  }
  bool is_abandoned() const override { return connection_->is_closed(); }
  bool is_backed_up() const override { return connection_->backlog_ > kBacklogBytes; }

 private:
  template <typename Work>
  void post(uint64_t bytes, Work work) {
    connection_->backlog_ += bytes;
    asio::post(connection_->socket_.get_executor(),
               [self = connection_, work = std::move(work),
                reservation = MemoryCounter::Reservation(connection_->shared_.stages.unsent,
                                                         bytes)]() mutable {
                 work(*self);
                 self->backlog_ -= reservation.bytes();
               });
  }

  std::shared_ptr<Connection> connection_;
};

Connection::Connection(tcp::socket socket, Shared& shared)
    : socket_(std::move(socket)),
      shared_(shared),
      reader_(shared.limits.body_bytes()),
      input_reservation_(shared.stages.arriving),
      output_reservation_(shared.stages.unsent) {}

void Connection::start() {
  error_code ignored;
  socket_.set_option(tcp::no_delay(true), ignored);
  socket_.set_option(tcp::socket::send_buffer_size(kSocketBufferBytes), ignored);
  socket_.non_blocking(true, ignored);
  receive();
}

void Connection::tick() {
  if (is_throttled_) receive();
  // Time spent waiting for the model or for memory does not count against the client.
  if (is_closed_ || (sending_.empty() && (phase_ == Phase::response || is_throttled_))) return;
  idle_time_ += kTick;
  const bool is_stalled = idle_time_ >= std::chrono::seconds(limits::kStalledSeconds);
  const bool is_slow = idle_time_ >= kStallUnderPressure;
  const RequestStages& stages = shared_.stages;
  if (unfinished_request_ != 0 && sending_.empty()) {
    if (is_stalled || (is_slow && stages.arriving.used() >= shared_.limits.input_bytes(false)))
      refuse(shared_.handler.make_error(408, "the request arrived too slowly; send it again"));
  } else if (is_stalled || (is_slow && !sending_.empty() &&
                            stages.unsent.used() >= shared_.limits.unsent_bytes())) {
    close();
  }
}

void Connection::close() {
  is_closed_ = true;
  discard_input();
  unsent_ = {};
  count_output();
  error_code ignored;
  socket_.close(ignored);
}

void Connection::await_input() {
  if (is_closed_ || std::exchange(awaits_input_, true)) return;
  socket_.async_wait(tcp::socket::wait_read, [self = shared_from_this()](const error_code& error) {
    self->awaits_input_ = false;
    error ? self->close() : self->receive();
  });
}

// Reads all available bytes of a request, so that few requests are partly received at any time.
void Connection::receive() {
  do {
    const size_t most = is_closed_ ? 0 : readable_bytes();
    is_throttled_ = most == 0 && !is_closed_;
    if (most == 0) return;
    error_code error;
    const size_t bytes = socket_.read_some(asio::buffer(shared_.buffer, most), error);
    if (error == asio::error::would_block) break;
    if (error) return close();
    count_progress(bytes);
    if (phase_ == Phase::closing) break;
    reader_.add({shared_.buffer.data(), bytes});
    parse();
  } while (phase_ == Phase::request);
  await_input();
}

size_t Connection::readable_bytes() const {
  if (phase_ == Phase::closing) return shared_.buffer.size();
  const uint64_t limit =
      shared_.limits.input_bytes(reader_.expected_bytes() <= MemoryLimits::kSmallRequestBytes);
  const bool is_favored =
      unfinished_request_ != 0 && unfinished_request_ == shared_.favored_request;
  const bool has_room = shared_.stages.unparsed.used() < limit &&
                        (shared_.stages.arriving.used() < limit || is_favored);
  const uint64_t own = MemoryLimits::kBytesPerConnection -
                       std::min(MemoryLimits::kBytesPerConnection, reader_.bytes());
  // The first read is short, because it is not yet known whether the request is small.
  return phase_ == Phase::request && has_room && own == 0 ? shared_.buffer.size() : own;
}

void Connection::parse() {
  using ParseState = RequestReader::ParseState;
  try {
    while (phase_ == Phase::request && reader_.bytes() > 0) {
      if (unfinished_request_ == 0) {
        unfinished_request_ = ++shared_.requests_begun;
        reset_idle_time();
      }
      const ParseState state = reader_.next();
      if (state == ParseState::needs_more) break;
      state == ParseState::head_done ? take_head() : take_request();
    }
  } catch (const HttpError& error) {
    refuse(shared_.handler.make_error(error.status, error.what()));
  }
  input_reservation_.resize(reader_.bytes());
  if (!std::exchange(owes_continue_, false) || phase_ != Phase::request) return;
  unsent_head_ += "HTTP/1.1 100 Continue\r\n\r\n";
  write({}, false);
}

void Connection::take_head() {
  const HttpRequest& request = reader_.request();
  keep_alive_ = request.keep_alive;
  supports_chunked_ = request.supports_chunked;
  wants_body_ = request.method != "HEAD";
  owes_continue_ = request.expects_continue;
  more_headers_ = shared_.handler.headers_for(request);
  if (std::optional<HttpResponse> refusal = shared_.handler.precheck(request))
    refuse(std::move(*refusal));
}

void Connection::take_request() {
  phase_ = Phase::response;
  unfinished_request_ = 0;
  reset_idle_time();
  shared_.handler.handle(reader_.take(), std::make_shared<PostedReply>(shared_from_this()));
}

// The rest of the request is read and dropped. Closing at once would reset the connection, and
// the client might never see why.
void Connection::refuse(HttpResponse response) {
  phase_ = Phase::closing;
  keep_alive_ = false;
  discard_input();
  reset_idle_time();
  send(std::move(response));
}

void Connection::discard_input() {
  reader_.clear();
  input_reservation_.resize(0);
  unfinished_request_ = 0;
}

void Connection::send(HttpResponse response) {
  std::string start = response.body.take(kSizedResponseBytes);
  begin_response(response.status, response.content_type,
                 response.body.empty() ? std::optional(start.size()) : std::nullopt);
  LazyText body(std::move(start));
  body.add(std::move(response.body));
  write(wants_body_ ? std::move(body) : LazyText(), true);
}

void Connection::stream(LazyText events, bool is_last) {
  if (!std::exchange(is_streaming_, !is_last))
    begin_response(200, "text/event-stream", std::nullopt);
  write(std::move(events), is_last);
}

void Connection::begin_response(int status, std::string_view type, std::optional<size_t> length) {
  namespace http = boost::beast::http;
  shared_.handler.count_response(status);
  is_chunked_ = !length && supports_chunked_;
  keep_alive_ &= (length || supports_chunked_) && !shared_.is_port_closed;
  const auto reason = http::obsolete_reason(http::int_to_status(status));
  std::string& head = unsent_head_;
  head += fmt::format("HTTP/1.1 {} {}\r\n", status, std::string_view(reason.data(), reason.size()));
  if (status != 204) head += fmt::format("Content-Type: {}\r\n", type);
  if (status != 204 && length) head += fmt::format("Content-Length: {}\r\n", *length);
  if (is_chunked_) head += "Transfer-Encoding: chunked\r\n";
  if (status == 401) head += "WWW-Authenticate: Bearer\r\n";
  if (status == 429) head += "Retry-After: 1\r\n";
  head += fmt::format("Cache-Control: no-cache\r\nConnection: {}\r\n{}\r\n",
                      keep_alive_ ? "keep-alive" : "close", std::exchange(more_headers_, {}));
}

void Connection::write(LazyText body, bool is_last) {
  if (is_closed_) return;
  unsent_.add(std::move(body));
  is_response_complete_ = is_last;
  sending_.empty() ? write_more() : count_output();
}

std::string Connection::next_piece() {
  std::string piece = std::exchange(unsent_head_, {});
  const std::string text = unsent_.take(kWriteBytes);
  if (!is_chunked_) return piece += text;
  if (!text.empty()) piece += fmt::format("{:x}\r\n{}\r\n", text.size(), text);
  if (is_response_complete_ && unsent_.empty()) {
    piece += "0\r\n\r\n";
    is_chunked_ = false;
  }
  return piece;
}

void Connection::write_more() {
  if (sent_ == sending_.size()) {
    next_piece().swap(sending_);
    sent_ = 0;
    count_output();
  }
  if (sending_.empty()) return end_response();
  socket_.async_write_some(asio::buffer(sending_) + sent_,
                           [self = shared_from_this()](const error_code& error, size_t bytes) {
                             self->sent_ += bytes;
                             self->count_progress(bytes);
                             error || self->is_closed_ ? self->close() : self->write_more();
                           });
}

void Connection::end_response() {
  reset_idle_time();
  if (!std::exchange(is_response_complete_, false)) return;
  if (keep_alive_) {
    phase_ = Phase::request;
    wants_body_ = true;
    parse();
  } else {
    error_code ignored;
    socket_.shutdown(tcp::socket::shutdown_send, ignored);
    phase_ = Phase::closing;
    discard_input();
  }
  await_input();
}

void Connection::count_output() {
  const uint64_t bytes = is_closed_ ? 0 : unsent_.bytes() + sending_.size();
  backlog_ += bytes - output_reservation_.bytes();
  output_reservation_.resize(bytes);
}

void Connection::count_progress(size_t bytes) {
  progress_ += bytes;
  if (progress_ >= kProgressBytes) reset_idle_time();
}

void Connection::reset_idle_time() {
  idle_time_ = {};
  progress_ = 0;
}

}  // namespace shardfit::server
