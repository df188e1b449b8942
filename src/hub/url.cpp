#include "hub/url.h"

#include <curl/curl.h>
#include <fmt/core.h>

#include <memory>

#include "base/strings.h"

namespace shardfit::hub {
namespace {

std::string take_curl_string(char* text) {
  const std::unique_ptr<char, decltype(&curl_free)> owned(text, curl_free);
  return text == nullptr ? "" : text;
}

}  // namespace

std::optional<Url> Url::parse(const std::string& reference, const Url* base) {
  const std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> url(curl_url(), curl_url_cleanup);
  const auto set = [&](const std::string& whole) {
    return curl_url_set(url.get(), CURLUPART_URL, whole.c_str(), 0) == CURLUE_OK;
  };
  const auto get = [&](CURLUPart part) {
    char* value = nullptr;
    curl_url_get(url.get(), part, &value, CURLU_NO_DEFAULT_PORT);
    return take_curl_string(value);
  };
  if ((base != nullptr && !set(base->text)) || !set(reference)) return std::nullopt;
  const std::string scheme = get(CURLUPART_SCHEME);
  if (scheme != "http" && scheme != "https") return std::nullopt;
  const std::string port = get(CURLUPART_PORT);
  return Url{get(CURLUPART_URL),
             fmt::format("{}://{}{}{}", scheme, ascii_lower(get(CURLUPART_HOST)),
                         port.empty() ? "" : ":", port)};
}

std::string url_escape(std::string_view segment) {
  return take_curl_string(curl_easy_escape(nullptr, std::string(segment).c_str(), 0));
}

}  // namespace shardfit::hub
