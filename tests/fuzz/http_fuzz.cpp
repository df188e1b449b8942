// Fuzzes the HTTP request parser. The input is one connection's bytes, delivered in two halves.

#include <cstdlib>

#include "base/strings.h"
#include "server/access_policy.h"

using namespace shardfit;

namespace {

void check_headers(const server::HttpRequest& request) {
  static const server::AccessPolicy kAccess({.allow_origin = {"*"}}, {"127.0.0.1", 8000, true});
  // A client's text must not be able to add a header to the response.
  const std::string headers = kAccess.cors_headers(request);
  for (const std::string_view line : split(headers, '\n')) {
    if (!line.empty() && !line.starts_with("Access-Control-") && line != "Vary: Origin\r")
      std::abort();
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using ParseState = server::RequestReader::ParseState;
  constexpr size_t kBodyBytes = 256;
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  server::RequestReader reader(kBodyBytes);
  try {
    for (const std::string_view part : {bytes.substr(0, size / 2), bytes.substr(size / 2)}) {
      reader.add(part);
      for (ParseState state = reader.next(); state != ParseState::needs_more;
           state = reader.next()) {
        check_headers(reader.request());
        if (state == ParseState::complete && reader.take().body.size() > kBodyBytes) std::abort();
      }
      if (reader.bytes() > size) std::abort();
    }
  } catch (const server::HttpError& error) {
    if (error.status < 400 || !is_utf8(error.what())) std::abort();
  }
  return 0;
}
