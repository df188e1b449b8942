#include "server/request_reader.h"

#include <algorithm>
#include <boost/beast/http/error.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <utility>

#include "base/error.h"
#include "base/limits.h"
#include "shardfit/size.h"

namespace shardfit::server {
namespace {

namespace http = boost::beast::http;
using boost::system::error_code;

constexpr uint32_t kHeadBytes = 64 * kKiB;

/// A body that grows as bytes arrive. Beast's string_body reserves the whole Content-Length at
/// once.
struct GrowingBody : http::string_body {
  // NOLINTNEXTLINE(readability-identifier-naming): the name is Beast's.
  struct reader : http::string_body::reader {
    using http::string_body::reader::reader;
    static void init(const boost::optional<uint64_t>& /*length*/, error_code& error) { error = {}; }
  };
};

std::string text_of(boost::beast::string_view view) {
  return {view.data(), view.size()};
}

std::optional<std::string> single_field(const http::fields& fields, http::field name) {
  if (fields.count(name) > 1)
    throw HttpError(400, fmt::format("the request has two {} headers", text_of(to_string(name))));
  return fields.count(name) == 0 ? std::nullopt : std::optional(text_of(fields[name]));
}

HttpError not_http(const error_code& error) {
  return {error == http::error::header_limit ? 431 : 400,
          "the request is not HTTP: " + error.message()};
}

}  // namespace

struct RequestReader::Parser : http::request_parser<GrowingBody> {};

RequestReader::RequestReader(uint64_t body_limit) : body_limit_(body_limit) {}

RequestReader::~RequestReader() = default;

RequestReader::ParseState RequestReader::next() {
  return parser_ ? read_body() : read_head();
}

// Incomplete headers are kept as raw bytes, because their parsed fields could be twenty times as
// large.
RequestReader::ParseState RequestReader::read_head() {
  if (input_.empty()) return ParseState::needs_more;
  auto parser = std::make_unique<Parser>();
  parser->header_limit(kHeadBytes);
  // Boost 1.74 does not always enforce this limit, so `read_body` does.
  parser->body_limit(UINT64_MAX);
  error_code error;
  const size_t used = parser->put(boost::asio::buffer(input_), error);
  if (error == http::error::need_more) {
    if (input_.size() < kHeadBytes) return ParseState::needs_more;
    error = http::error::header_limit;
  }
  if (error) throw not_http(error);

  auto& message = parser->get();
  const std::string target = text_of(message.target());
  request_ = {
      .method = text_of(message.method_string()),
      .path = target.substr(0, target.find('?')),
      .host = single_field(message, http::field::host),
      .origin = single_field(message, http::field::origin),
      .authorization = text_of(message[http::field::authorization]),
      .preflight_headers = text_of(message[http::field::access_control_request_headers]),
      .keep_alive = message.keep_alive(),
      .supports_chunked = message.version() >= 11,
      .expects_continue = boost::beast::iequals(message[http::field::expect], "100-continue")};
  message.base() = {};
  parser_ = std::move(parser);
  head_bytes_ = used;
  consume(used);
  return ParseState::head_done;
}

RequestReader::ParseState RequestReader::read_body() {
  error_code error;
  size_t used = 0;
  for (;;) {
    if (std::max<uint64_t>(parser_->content_length().value_or(0), parser_->get().body().size()) >
        body_limit_) {
      throw HttpError(413, fmt::format("the body is larger than the limit of {}; shorten it, or "
                                       "raise the server's --max-body-size",
                                       format_size(body_limit_)));
    }
    // Boost 1.74 asserts that five bytes of the last chunk are available. A last chunk is never
    // shorter than that.
    const size_t least = parser_->chunked() ? 5 : 1;
    if (parser_->is_done() || input_.size() - used < least || error) break;
    used += parser_->put(boost::asio::buffer(input_) + used, error);
  }
  consume(used);
  // Chunk headers and the trailer have the same size limit as the request headers.
  if (error == http::error::need_more && input_.size() >= kHeadBytes)
    error = http::error::header_limit;
  if (error && error != http::error::need_more) throw not_http(error);
  return parser_->is_done() ? ParseState::complete : ParseState::needs_more;
}

void RequestReader::consume(size_t bytes) {
  input_.erase(0, bytes);
  input_.shrink_to_fit();
}

HttpRequest RequestReader::take() {
  request_.body = std::move(parser_->get().body());
  request_.body.shrink_to_fit();
  parser_.reset();
  head_bytes_ = 0;
  return std::exchange(request_, {});
}

void RequestReader::clear() {
  if (parser_) take();
  consume(input_.size());
}

uint64_t RequestReader::bytes() const {
  return input_.size() + head_bytes_ + (parser_ ? parser_->get().body().size() : 0);
}

uint64_t RequestReader::expected_bytes() const {
  return std::max(bytes(), parser_ ? parser_->content_length().value_or(0) : 0);
}

}  // namespace shardfit::server
