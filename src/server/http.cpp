#include "server/http.h"

#include <atomic>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/error.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/limits.h"
#include "shardfit/size.h"

namespace shardfit::server {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using boost::system::error_code;
using namespace std::chrono_literals;

constexpr size_t kReadBytes = 16 * kKiB;
constexpr uint32_t kHeaderBytes = 64 * kKiB;

std::string text_of(boost::beast::string_view view) {
  return {view.data(), view.size()};
}

/// A read is always pending, so a client that leaves is noticed while its answer is still being
/// computed. What it sends meanwhile waits in the buffer.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  /// `arriving` counts the bytes of all connections' bodies that are not yet whole.
  Connection(tcp::socket socket, HttpHandler& handler, uint64_t& arriving)
      : socket_(std::move(socket)),
        timer_(socket_.get_executor()),
        handler_(handler),
        arriving_(arriving) {}

  void start() {
    error_code ignored;
    socket_.set_option(tcp::no_delay(true), ignored);
    next_request();
  }

  bool is_closed() const { return is_closed_; }
  template <typename Work>
  void post(Work work) {
    asio::post(socket_.get_executor(),
               [self = shared_from_this(), work = std::move(work)]() mutable { work(*self); });
  }

  void send(const HttpResponse& response) {
    const std::string length = fmt::format("Content-Length: {}\r\n", response.body.size());
    write(head(response.status, response.content_type, length) + (wants_body_ ? response.body : ""),
          true);
  }

  void stream(const std::string& events, bool is_last) {
    std::string bytes;
    if (!std::exchange(is_streaming_, !is_last)) {
      keeps_alive_ &= knows_chunks_;
      bytes = head(200, "text/event-stream", knows_chunks_ ? "Transfer-Encoding: chunked\r\n" : "");
    }
    if (!events.empty())
      bytes += knows_chunks_ ? fmt::format("{:x}\r\n{}\r\n", events.size(), events) : events;
    write(bytes + (is_last && knows_chunks_ ? "0\r\n\r\n" : ""), is_last);
  }

 private:
  enum class Phase { head, body, answer, closing };

  std::string head(int status, std::string_view type, std::string_view framing) {
    handler_.count_response(status);
    return fmt::format(
        "HTTP/1.1 {} {}\r\nContent-Type: {}\r\n{}Cache-Control: no-cache\r\nConnection: "
        "{}\r\n{}\r\n",
        status, text_of(http::obsolete_reason(http::int_to_status(status))), type, framing,
        keeps_alive_ ? "keep-alive" : "close",
        status == 401   ? "WWW-Authenticate: Bearer\r\n"
        : status == 429 ? "Retry-After: 1\r\n"
                        : "");
  }

  void next_request() {
    phase_ = Phase::head;
    wants_body_ = true;
    parser_.emplace();
    parser_->header_limit(kHeaderBytes);
    parser_->body_limit(UINT64_MAX);  // Boost 1.74 lets its own be passed.
    parse();
  }

  void parse() {
    while (!is_closed_ && phase_ < Phase::answer && input_.size() > 0) {
      error_code error;
      input_.consume(parser_->put(input_.data(), error));
      if (error == http::error::need_more) break;
      if (error) {
        refuse(handler_.refusal(error == http::error::header_limit ? 431 : 400,
                                "the request is not HTTP: " + error.message()));
      } else if (std::max<uint64_t>(parser_->content_length().value_or(0),
                                    parser_->get().body().size()) > limits::kBodyBytes) {
        refuse(handler_.refusal(
            413, "the body is larger than the limit of " + format_size(limits::kBodyBytes)));
      } else if (count_body(parser_->get().body().size());
                 !parser_->is_done() && counted_ > 0 && arriving_ > limits::kUnreadBodyBytes) {
        refuse(handler_.refusal(429, "the bodies on their way have reached the limit of " +
                                         format_size(limits::kUnreadBodyBytes) +
                                         "; try again later"));
      } else {
        if (phase_ == Phase::head) take_head();
        if (phase_ == Phase::body && parser_->is_done()) take_body();
      }
    }
    watch_for_stall();
    read();
  }

  void take_head() {
    const auto& message = parser_->get();
    const std::string target = text_of(message.target());
    request_ = {text_of(message.method_string()), target.substr(0, target.find('?')),
                text_of(message[http::field::authorization])};
    keeps_alive_ = message.keep_alive();
    knows_chunks_ = message.version() >= 11;
    wants_body_ = request_.method != "HEAD";
    phase_ = Phase::body;
    if (const std::optional<HttpResponse> refusal = handler_.screen(request_))
      return refuse(*refusal);
    if (boost::beast::iequals(message[http::field::expect], "100-continue"))
      write("HTTP/1.1 100 Continue\r\n\r\n", false);
  }

  void take_body();

  void count_body(uint64_t bytes) { arriving_ += bytes - std::exchange(counted_, bytes); }

  // The rest of the request is read and dropped. Closing at once would reset the connection, and
  // the client might never see why.
  void refuse(const HttpResponse& response) {
    phase_ = Phase::closing;
    keeps_alive_ = false;
    parser_.reset();
    count_body(0);
    send(response);
  }

  void read() {
    if (phase_ == Phase::closing) input_.clear();
    if (is_closed_ || is_reading_ || (phase_ == Phase::answer && input_.size() >= kHeaderBytes))
      return;
    is_reading_ = true;
    socket_.async_read_some(asio::buffer(received_), [self = shared_from_this()](
                                                         const error_code& error, size_t bytes) {
      self->is_reading_ = false;
      if (error) return self->close();
      self->input_.commit(
          asio::buffer_copy(self->input_.prepare(bytes), asio::buffer(self->received_, bytes)));
      self->phase_ < Phase::answer ? self->parse() : self->read();
    });
  }

  void write(const std::string& bytes, bool is_last) {
    if (is_closed_) return;
    unsent_ += bytes;
    is_answered_ = is_last;
    if (sending_.empty()) write_more();
  }

  void write_more() {
    if (sent_ == sending_.size()) {
      std::string().swap(sending_);
      sending_.swap(unsent_);
      sent_ = 0;
    }
    watch_for_stall();
    if (sending_.empty()) return end_answer();
    socket_.async_write_some(asio::buffer(sending_) + sent_,
                             [self = shared_from_this()](const error_code& error, size_t bytes) {
                               self->sent_ += bytes;
                               error ? self->close() : self->write_more();
                             });
  }

  void end_answer() {
    if (!std::exchange(is_answered_, false)) return;
    if (keeps_alive_) return next_request();
    error_code ignored;
    socket_.shutdown(tcp::socket::shutdown_send, ignored);
    phase_ = Phase::closing;
    watch_for_stall();
    read();
  }

  // Waiting for the model is not the client's doing.
  void watch_for_stall() {
    timer_.cancel();
    if (is_closed_ || (phase_ == Phase::answer && sending_.empty())) return;
    timer_.expires_after(std::chrono::seconds(limits::kStalledSeconds));
    timer_.async_wait([self = shared_from_this()](const error_code& cancelled) {
      if (!cancelled) self->close();
    });
  }

  void close() {
    is_closed_ = true;
    count_body(0);
    error_code ignored;
    socket_.close(ignored);
    timer_.cancel();
  }

  tcp::socket socket_;
  asio::steady_timer timer_;
  HttpHandler& handler_;
  uint64_t& arriving_;
  uint64_t counted_ = 0;
  std::atomic<bool> is_closed_ = false;
  Phase phase_ = Phase::head;

  std::array<char, kReadBytes> received_;
  boost::beast::flat_buffer input_;
  bool is_reading_ = false;
  std::optional<http::request_parser<http::string_body>> parser_;
  HttpRequest request_;

  bool keeps_alive_ = false;
  bool knows_chunks_ = true;
  bool wants_body_ = true;
  bool is_streaming_ = false;
  bool is_answered_ = false;
  std::string sending_;
  size_t sent_ = 0;
  std::string unsent_;
};

class PostedReply final : public Reply {
 public:
  explicit PostedReply(std::shared_ptr<Connection> connection)
      : connection_(std::move(connection)) {}

  void send(HttpResponse response) override {
    connection_->post([response = std::move(response)](Connection& self) { self.send(response); });
  }
  void stream(std::string events, bool is_last) override {
    connection_->post(
        [events = std::move(events), is_last](Connection& self) { self.stream(events, is_last); });
  }
  bool is_abandoned() const override { return connection_->is_closed(); }

 private:
  std::shared_ptr<Connection> connection_;
};

void Connection::take_body() {
  phase_ = Phase::answer;
  count_body(0);
  request_.body = std::move(parser_->get().body());
  handler_.handle(std::move(request_), std::make_shared<PostedReply>(shared_from_this()));
}

}  // namespace

struct HttpServer::State {
  explicit State(HttpHandler& given) : handler(given) {}

  void accept() {
    acceptor.async_accept([this](const error_code& error, tcp::socket socket) {
      if (!acceptor.is_open()) return;
      if (!error) {
        std::make_shared<Connection>(std::move(socket), handler, arriving)->start();
        return accept();
      }
      timer.expires_after(100ms);  // Until a descriptor is free.
      timer.async_wait([this](const error_code& cancelled) {
        if (!cancelled) accept();
      });
    });
  }

  HttpHandler& handler;
  uint64_t arriving = 0;
  asio::io_context context;
  tcp::acceptor acceptor{context};
  asio::steady_timer timer{context};
  Address address;
  std::thread thread;
};

HttpServer::HttpServer(const std::string& host, int port, HttpHandler& handler)
    : state_(std::make_unique<State>(handler)) {
  within("--port", port, 0, UINT16_MAX);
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
  stop();
}

const Address& HttpServer::address() const {
  return state_->address;
}

void HttpServer::start() {
  state_->accept();
  state_->thread = std::thread([this] { state_->context.run(); });
}

void HttpServer::stop() {
  if (!state_->thread.joinable()) return;
  asio::post(state_->context, [this] {
    state_->acceptor.close();
    state_->timer.expires_after(200ms);
    state_->timer.async_wait([this](const error_code& /*cancelled*/) { state_->context.stop(); });
  });
  state_->thread.join();
}

}  // namespace shardfit::server
