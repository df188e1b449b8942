#include "hub/client.h"

#include <algorithm>
#include <array>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"
#include "hub/names.h"

namespace shardfit::hub {
namespace {

using namespace std::chrono_literals;

constexpr std::array kBackoffDelays = {100ms, 400ms, 2000ms, 8000ms, 8000ms};
/// A hub that has never responded is more likely unreachable than busy, so it gets fewer retries.
constexpr int kRetriesAtFirstContact = 2;
/// The hub's rate limits reset within five minutes.
constexpr auto kMaxRetryAfter = 310s;
constexpr auto kSingleAttemptTimeout = 2s;
constexpr int kMaxRedirects = 10;
/// Bounds on the range size, for a server that refuses to send the rest of a file at once.
constexpr uint64_t kMaxRangeBytes = kGiB;
constexpr uint64_t kMinRangeBytes = 16 * kKiB;

Url parse_endpoint(const std::string& text) {
  std::optional<Url> url = Url::parse(text);
  if (!url) fail("HF_ENDPOINT must be an http or https URL, such as https://huggingface.co");
  return std::move(*url);
}

/// The hub puts a file's metadata in its redirect to the CDN. The plain ETag of any other redirect
/// may belong to the redirect's own body.
bool has_file_metadata(const Response& redirect) {
  return !redirect.header("x-linked-etag").empty() ||
         (is_hash(redirect.etag()) && !redirect.header("x-repo-commit").empty());
}

}  // namespace

Client::Client(Settings settings, std::string repo, Reporter reporter)
    : settings_(std::move(settings)),
      repo_(std::move(repo)),
      reporter_(std::move(reporter)),
      endpoint_(parse_endpoint(settings_.endpoint)),
      token_(Token::from_environment(reporter_)) {}

FileMetadata Client::get_metadata(const std::string& revision, const std::string& file,
                                  RetryPolicy policy) {
  Request request{.url = resolve_url(revision, file), .timeout = settings_.etag_timeout};
  if (policy == RetryPolicy::single_attempt)
    request.timeout = std::min(request.timeout, kSingleAttemptTimeout);
  for (int retry = 0;; ++retry) {
    try {
      const FinalResponse result = send_following_redirects(request);
      FileMetadata info = to_metadata(result, revision, file);
      if (info.state != FileMetadata::State::present) return info;
      info.etag = result.response.etag();
      info.size = result.response.file_size();
      if (info.commit.empty() || !is_safe_relative_path(info.etag) ||
          info.etag.find('/') != info.etag.npos) {
        fail(
            "{} does not answer as a hub does: {} needs an X-Repo-Commit and a plain name as its "
            "ETag, but has {} and {}; check HF_ENDPOINT and the proxy settings",
            origin(), quote(file), quote(info.commit), quote(redacted(info.etag)));
      }
      return info;
    } catch (const NetworkError& error) {
      if (policy == RetryPolicy::single_attempt) throw;
      back_off(error, retry);
    }
  }
}

FileMetadata Client::get(const std::string& commit, const std::string& file, uint64_t begin,
                         uint64_t end, const Receiver& receiver, RetryPolicy policy) {
  uint64_t next = begin;                // The first byte not yet delivered.
  std::optional<uint64_t> body_offset;  // File offset of the response's next byte.
  std::optional<uint64_t> size;
  const auto start = [&](const Response& response) {
    const std::optional<ContentRange> range = response.content_range();
    if (!range || range->begin > next) {
      fail<IoError>("asked for {} from byte {}, {} sent the range {}; try another HF_ENDPOINT",
                    quote(file), next, origin(), quote(redacted(response.header("content-range"))));
    }
    size = range->file_size;
    return range->begin;
  };
  Request request{.url = resolve_url(commit, file), .timeout = settings_.download_timeout};
  request.receive = [&](const Response& response, std::string_view bytes) {
    const uint64_t first = body_offset ? *body_offset : start(response);
    const uint64_t last = first + bytes.size();
    body_offset = last;
    // A server that ignores Range starts too early and would go on too long.
    if (const uint64_t stop = std::min(last, end); stop > next) {
      receiver(bytes.substr(next - first, stop - next), size);
      next = stop;
    }
    return last <= end;
  };

  uint64_t max_range_bytes = UINT64_MAX;
  for (int retry = 0;;) {
    const uint64_t from = next;
    const uint64_t until =
        end - from <= max_range_bytes ? end : std::min(from + max_range_bytes, size.value_or(end));
    body_offset.reset();
    request.headers.clear();
    if (from > 0 || until != UINT64_MAX) {
      const std::string to = until == UINT64_MAX ? "" : std::to_string(until - 1);
      request.headers.push_back(fmt::format("Range: bytes={}-{}", from, to));
    }
    try {
      const FinalResponse result = send_following_redirects(request);
      const Response& response = result.response;
      if ((response.status == 400 || response.status == 413) && until - from > kMinRangeBytes) {
        max_range_bytes = std::min((until - from) / 4, kMaxRangeBytes);
        continue;
      }
      if (response.status == 416) {  // The file ends before `from`.
        return {.size =
                    from == 0 ? 0 : response.content_range().value_or(ContentRange{}).file_size};
      }
      FileMetadata info = to_metadata(result, commit, file);
      if (info.state != FileMetadata::State::present) return info;
      if (!body_offset) body_offset = start(response);
      if (!size && response.status == 200 && *body_offset <= end) size = body_offset;
      info.size = size;
      if (size ? next >= std::min(end, *size) : until == end || next < until) return info;
      // A server may send less of a range than it was asked for.
      if (next == from) fail<NetworkError>("{} sent none of {}", result.origin, quote(file));
    } catch (const NetworkError& error) {
      if (next == end) return {.size = size};
      if (policy == RetryPolicy::single_attempt) throw;
      if (next > from) retry = 0;
      back_off(error, retry++);
    }
  }
}

Url Client::resolve_url(const std::string& revision, const std::string& file) const {
  std::string url =
      fmt::format("{}/{}/resolve/{}", settings_.endpoint, repo_, url_escape(revision));
  for (const std::string_view segment : split(file, '/')) url += "/" + url_escape(segment);
  return {url, origin()};
}

Client::FinalResponse Client::send_following_redirects(Request request) {
  request.headers.emplace_back("Accept-Encoding: identity");
  bool sends_token = token_.has_value();
  if (token_) request.headers.push_back("Authorization: Bearer " + token_->secret);
  FinalResponse result;
  for (int hop = 0; hop <= kMaxRedirects; ++hop) {
    const Response& response = result.response = http_.send(request);
    has_responded_ = true;
    result.origin = request.url.origin;
    if (result.commit.empty()) result.commit = response.header("x-repo-commit");
    if (response.is_transient()) {
      throw NetworkError(
          fmt::format("{} answered with HTTP status {}", result.origin, response.status),
          response.retry_after());
    }
    if (!response.is_redirect()) return result;
    result.redirect_has_metadata = result.redirect_has_metadata || has_file_metadata(response);
    if (result.redirect_has_metadata && !request.receive) return result;

    const std::string location(response.header("location"));
    const std::optional<Url> target = Url::parse(location, &request.url);
    // Error messages show the target's origin, so the origin must not contain the token.
    if (!target || redacted(target->origin) != target->origin) {
      fail("{} redirects to something other than an http or https URL; check HF_ENDPOINT",
           result.origin);
    }
    request.url = *target;
    if (target->origin != origin() && std::exchange(sends_token, false)) request.headers.pop_back();
  }
  fail<IoError>("{} redirects more than {} times; check HF_ENDPOINT", origin(), kMaxRedirects);
}

FileMetadata Client::to_metadata(const FinalResponse& result, const std::string& revision,
                                 const std::string& file) {
  const Response& response = result.response;
  const std::string_view code = response.header("x-error-code");
  FileMetadata info{.commit = result.commit};
  if (response.status == 404 && code == "EntryNotFound") {
    info.state = FileMetadata::State::entry_not_found;
  } else if (response.status == 404 && code.empty() && !result.redirect_has_metadata) {
    info.state = FileMetadata::State::not_on_server;
  } else if (!response.is_success() && !response.is_redirect()) {
    raise_for_status(result, revision, file);
  }
  if (!info.commit.empty() &&
      (!is_hash(info.commit) || (is_hash(revision) && info.commit != revision))) {
    fail("{} gives {} as the commit of revision {}, which it cannot be; check HF_ENDPOINT",
         origin(), quote(redacted(info.commit)), quote(revision));
  }
  return info;
}

void Client::raise_for_status(const FinalResponse& result, const std::string& revision,
                              const std::string& file) const {
  const int status = result.response.status;
  const std::string_view code = result.response.header("x-error-code");
  const std::string_view message = result.response.header("x-error-message");
  const std::string detail = fmt::format("HTTP status {}{}", status,
                                         message.empty() ? "" : ", " + quote(redacted(message)));
  if (code == "RevisionNotFound") {
    fail<RevisionNotFoundError>("{} has no revision {}; give one of its branches, tags or commits",
                                repo_, quote(revision));
  }
  if (code == "GatedRepo") {
    fail("{0} is gated: ask for access at {1}/{0}, and {2}", repo_, origin(), access_hint());
  }
  if (code == "EgressLimitReached") {
    fail<IoError>("the download quota at {} is used up ({}); try again later", origin(), detail);
  }
  const bool from_hub = result.origin == origin();
  if (from_hub && token_ && status == 401 && message.starts_with("Invalid credentials")) {
    fail("{} does not accept the token in {}; replace it with a current one, or remove it",
         origin(), token_->source);
  }
  if (code == "RepoNotFound" || (from_hub && status == 401)) fail_repo_not_found(detail);
  if (from_hub && status == 403) {
    fail("{} refuses access to {} ({}); check the id or the folder's path, and {}", origin(), repo_,
         detail, access_hint());
  }
  fail<IoError>("cannot get {} of {} from {} ({}); try again later", quote(file), repo_,
                result.origin, detail);
}

void Client::fail_repo_not_found(std::string_view why) const {
  fail(
      "{} is neither a folder here nor a model at {} ({}); check the spelling, and if the model is "
      "private, {}",
      quote(repo_), origin(), why, access_hint());
}

void Client::back_off(const NetworkError& error, int retry) const {
  if (retry >=
      (has_responded_ ? static_cast<int>(kBackoffDelays.size()) : kRetriesAtFirstContact)) {
    fail<IoError>(
        "cannot get the hub model {} after {} tries: {}; check the network, HF_ENDPOINT "
        "and the proxy settings, and run the command again",
        quote(repo_), retry + 1, error.what());
  }
  std::chrono::milliseconds wait = kBackoffDelays.at(retry);
  if (error.retry_after) {
    if (*error.retry_after > kMaxRetryAfter)
      fail<IoError>("{}; try again in {} s, as it asks", error.what(), error.retry_after->count());
    wait = *error.retry_after;
  }
  if (wait >= 1s) reporter_.warn(fmt::format("{}; trying again in {} s", error.what(), wait / 1s));
  std::this_thread::sleep_for(wait);
}

std::string Client::access_hint() const {
  if (!token_) return "set HF_TOKEN to a token that may read it";
  return fmt::format("check that the token in {} may read it", token_->source);
}

std::string Client::redacted(std::string_view text) const {
  // A dummy token such as "x" is not a secret, and would match almost any text.
  constexpr size_t kMinSecretLength = 8;
  const bool echoes = token_ && token_->secret.size() >= kMinSecretLength &&
                      ascii_lower(text).find(ascii_lower(token_->secret)) != text.npos;
  return std::string(echoes ? "(text that holds the token)" : text);
}

}  // namespace shardfit::hub
