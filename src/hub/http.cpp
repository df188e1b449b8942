#include "hub/http.h"

#include <curl/curl.h>

#include <array>
#include <exception>
#include <filesystem>
#include <utility>

#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"

namespace shardfit::hub {
namespace {

using Clock = std::chrono::steady_clock;

Response read_response(CURL* curl) {
  long status = 0;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
  Response response{static_cast<int>(status)};
  for (curl_header* header = nullptr;
       (header = curl_easy_nextheader(curl, CURLH_HEADER, -1, header)) != nullptr;) {
    response.headers.emplace(ascii_lower(header->name), header->value);
  }
  return response;
}

/// One request in flight. Exceptions must not cross libcurl, so the callbacks store them here.
struct Transfer {
  CURL* curl;
  const Request& request;
  Clock::time_point last_activity = Clock::now();
  std::optional<Response> response;
  uint64_t error_body_bytes = 0;
  bool stopped_early = false;
  std::exception_ptr error;

  bool accept(std::string_view bytes) {
    if (!response) response = read_response(curl);
    if (!response->is_success()) {
      // Reading a short error page to its end keeps the connection usable.
      error_body_bytes += bytes.size();
      return error_body_bytes <= 64 * kKiB;
    }
    const bool wanted = request.receive(*response, bytes);
    last_activity = Clock::now();
    return wanted;
  }

  static size_t on_body(char* data, size_t /*one*/, size_t size, void* self) {
    auto& transfer = *static_cast<Transfer*>(self);
    try {
      transfer.stopped_early = !transfer.accept({data, size});
    } catch (...) {
      transfer.error = std::current_exception();
    }
    return transfer.stopped_early || transfer.error ? CURL_WRITEFUNC_ERROR : size;
  }

  static int on_progress(void* self, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    const auto& transfer = *static_cast<Transfer*>(self);
    return Clock::now() - transfer.last_activity >= transfer.request.timeout ? 1 : 0;
  }
};

std::string default_path(CURL* curl, CURLINFO which) {
  const char* path = nullptr;
  curl_easy_getinfo(curl, which, &path);
  return path == nullptr ? "" : path;
}

std::string certificate_bundle(CURL* curl) {
  for (const char* name : {"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"}) {
    if (const auto bundle = environment(name)) return *bundle;
  }
  return default_path(curl, CURLINFO_CAINFO);
}

/// Sets the CA path for both the host and the proxy. An empty `path` clears it.
void set_ca_path(CURL* curl, CURLoption host, CURLoption proxy, const std::string& path) {
  for (const CURLoption option : {host, proxy}) {
    curl_easy_setopt(curl, option, path.empty() ? nullptr : path.c_str());
  }
}

/// libcurl reads the other proxy variables itself, but this one only in lower case.
void choose_proxy(CURL* curl, const Url& url) {
  const auto proxy = environment("HTTP_PROXY");
  const bool applies = proxy && url.origin.starts_with("http:") && !environment("http_proxy");
  curl_easy_setopt(curl, CURLOPT_PROXY, applies ? proxy->c_str() : nullptr);
}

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

HttpSession::HttpSession() : curl_(curl_easy_init(), curl_easy_cleanup) {
  CURL* curl = curl_.get();
  if (curl == nullptr) fail<IoError>("cannot start libcurl");
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "shardfit/" SHARDFIT_VERSION);
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  // Otherwise a request that times out still waits for its name lookup to end.
  curl_easy_setopt(curl, CURLOPT_QUICK_EXIT, 1L);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, static_cast<long>(256 * kKiB));
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, Transfer::on_body);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, Transfer::on_progress);

  // Parsing the system's whole CA bundle takes longer than loading a small model. Its folder has
  // the same certificates by hash, read on demand. So the bundle is loaded only if verification
  // fails.
  std::string bundle = certificate_bundle(curl);
  const auto folder = environment("SSL_CERT_DIR").value_or(default_path(curl, CURLINFO_CAPATH));
  if (std::filesystem::path(bundle).parent_path() == folder && !folder.empty()) {
    deferred_bundle_ = std::exchange(bundle, "");
  }
  set_ca_path(curl, CURLOPT_CAPATH, CURLOPT_PROXY_CAPATH, folder);
  set_ca_path(curl, CURLOPT_CAINFO, CURLOPT_PROXY_CAINFO, bundle);
}

Response HttpSession::send(const Request& request) {
  CURL* curl = curl_.get();
  std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers(nullptr, curl_slist_free_all);
  for (const std::string& header : request.headers) {
    headers.reset(curl_slist_append(headers.release(), header.c_str()));
  }
  Transfer transfer{curl, request};
  std::array<char, CURL_ERROR_SIZE> detail{};
  choose_proxy(curl, request.url);
  curl_easy_setopt(curl, CURLOPT_URL, request.url.text.c_str());
  curl_easy_setopt(curl, request.receive ? CURLOPT_HTTPGET : CURLOPT_NOBODY, 1L);
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, detail.data());
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  const CURLcode code = curl_easy_perform(curl);
  // libcurl must not use this function's locals when it later closes the connection.
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 1L);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, nullptr);

  if (transfer.error) std::rethrow_exception(transfer.error);
  if (code == CURLE_OK || transfer.stopped_early) return read_response(curl);
  const std::string& origin = request.url.origin;
  if (code == CURLE_ABORTED_BY_CALLBACK) {
    fail<NetworkError>("{} sent nothing for {} s", origin, request.timeout.count());
  }
  const std::string reason = printable(detail[0] != 0 ? detail.data() : curl_easy_strerror(code));
  if (code != CURLE_PEER_FAILED_VERIFICATION && code != CURLE_SSL_CACERT_BADFILE) {
    fail<NetworkError>("the connection to {} failed ({})", origin, reason);
  }
  if (deferred_bundle_.empty()) {
    fail<IoError>("cannot verify {} ({}); set SSL_CERT_FILE to a bundle with its authority", origin,
                  reason);
  }
  set_ca_path(curl, CURLOPT_CAINFO, CURLOPT_PROXY_CAINFO, std::exchange(deferred_bundle_, ""));
  return send(request);
}

}  // namespace shardfit::hub
