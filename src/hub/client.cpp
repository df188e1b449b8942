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

constexpr std::array kPauses = {100ms, 400ms, 2000ms, 8000ms, 8000ms};
/// A hub that has never responded is more likely unreachable than busy, so it gets fewer retries.
constexpr int kRetriesAtFirstContact = 2;
/// The hub's rate limits reset within five minutes.
constexpr auto kLongestPause = 310s;
constexpr auto kBriefTimeout = 2s;
constexpr int kMostRedirects = 10;
/// Bounds on the range size, for a server that refuses to send the rest of a file at once.
constexpr uint64_t kWidestRange = kGiB;
constexpr uint64_t kNarrowestRange = 16 * kKiB;

/// An HTTP status that is worth retrying, such as 429 or 503.
class BusyError : public NetworkError {
 public:
  BusyError(const std::string& message, std::optional<std::chrono::seconds> pause)
      : NetworkError(message), retry_after(pause) {}

  std::optional<std::chrono::seconds> retry_after;
};

Url parse_endpoint(const std::string& text) {
  std::optional<Url> url = Url::parse(text);
  if (!url) fail("HF_ENDPOINT must be an http or https URL, such as https://huggingface.co");
  return std::move(*url);
}

/// The hub puts a file's metadata in its redirect to the CDN. The plain ETag of any other redirect
/// may belong to the redirect's own body.
bool describes_file(const Reply& redirect) {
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

FileInfo Client::describe(const std::string& revision, const std::string& file, Patience patience) {
  Request request{.url = locate(revision, file), .timeout = settings_.lookup_timeout};
  if (patience == Patience::brief) request.timeout = std::min(request.timeout, kBriefTimeout);
  for (int retry = 0;; ++retry) {
    try {
      const Answer answer = follow(request);
      FileInfo info = interpret(answer, revision, file);
      if (info.state != FileInfo::State::present) return info;
      info.etag = answer.reply.etag();
      info.size = answer.reply.file_size();
      if (info.commit.empty() || !is_inner_path(info.etag) ||
          info.etag.find('/') != info.etag.npos) {
        fail(
            "{} does not answer as a hub does: {} needs an X-Repo-Commit and a plain name as its "
            "ETag, but has {} and {}; check HF_ENDPOINT and the proxy settings",
            origin(), quote(file), quote(info.commit), quote(redacted(info.etag)));
      }
      return info;
    } catch (const NetworkError& error) {
      if (patience == Patience::brief) throw;
      pause(error, retry);
    }
  }
}

FileInfo Client::get(const std::string& commit, const std::string& file, uint64_t begin,
                     uint64_t end, const Receiver& receiver, Patience patience) {
  uint64_t next = begin;          // The first byte not yet delivered.
  std::optional<uint64_t> ahead;  // File offset of the response's next byte.
  std::optional<uint64_t> size;
  const auto start = [&](const Reply& reply) {
    const std::optional<Extent> extent = reply.extent();
    if (!extent || extent->begin > next) {
      fail<IoError>("asked for {} from byte {}, {} sent the range {}; try another HF_ENDPOINT",
                    quote(file), next, origin(), quote(redacted(reply.header("content-range"))));
    }
    size = extent->file_size;
    return extent->begin;
  };
  Request request{.url = locate(commit, file), .timeout = settings_.stall_timeout};
  request.receive = [&](const Reply& reply, std::string_view bytes) {
    const uint64_t first = ahead ? *ahead : start(reply);
    const uint64_t last = first + bytes.size();
    ahead = last;
    // A server that ignores Range starts too early and would go on too long.
    if (const uint64_t stop = std::min(last, end); stop > next) {
      receiver(bytes.substr(next - first, stop - next), size);
      next = stop;
    }
    return last <= end;
  };

  uint64_t width = UINT64_MAX;
  for (int retry = 0;;) {
    const uint64_t from = next;
    const uint64_t until = end - from <= width ? end : std::min(from + width, size.value_or(end));
    ahead.reset();
    request.headers.clear();
    if (from > 0 || until != UINT64_MAX) {
      const std::string to = until == UINT64_MAX ? "" : std::to_string(until - 1);
      request.headers.push_back(fmt::format("Range: bytes={}-{}", from, to));
    }
    try {
      const Answer answer = follow(request);
      const Reply& reply = answer.reply;
      if ((reply.status == 400 || reply.status == 413) && until - from > kNarrowestRange) {
        width = std::min((until - from) / 4, kWidestRange);
        continue;
      }
      if (reply.status == 416) {  // The file ends before `from`.
        return {.size = from == 0 ? 0 : reply.extent().value_or(Extent{}).file_size};
      }
      FileInfo info = interpret(answer, commit, file);
      if (info.state != FileInfo::State::present) return info;
      if (!ahead) ahead = start(reply);
      if (!size && reply.status == 200 && *ahead <= end) size = ahead;
      info.size = size;
      if (size ? next >= std::min(end, *size) : until == end || next < until) return info;
      // A server may send less of a range than it was asked for.
      if (next == from) fail<NetworkError>("{} sent none of {}", answer.origin, quote(file));
    } catch (const NetworkError& error) {
      if (next == end) return {.size = size};
      if (patience == Patience::brief) throw;
      if (next > from) retry = 0;
      pause(error, retry++);
    }
  }
}

Url Client::locate(const std::string& revision, const std::string& file) const {
  std::string url =
      fmt::format("{}/{}/resolve/{}", settings_.endpoint, repo_, url_escape(revision));
  for (const std::string_view segment : split(file, '/')) url += "/" + url_escape(segment);
  return {url, origin()};
}

Client::Answer Client::follow(Request request) {
  request.headers.emplace_back("Accept-Encoding: identity");
  bool sends_token = token_.has_value();
  if (token_) request.headers.push_back("Authorization: Bearer " + token_->secret);
  Answer answer;
  for (int hop = 0; hop <= kMostRedirects; ++hop) {
    const Reply& reply = answer.reply = http_.send(request);
    has_answered_ = true;
    answer.origin = request.url.origin;
    if (answer.commit.empty()) answer.commit = reply.header("x-repo-commit");
    if (reply.is_transient()) {
      throw BusyError(fmt::format("{} answered with HTTP status {}", answer.origin, reply.status),
                      reply.retry_after());
    }
    if (!reply.is_redirect()) return answer;
    answer.listed = answer.listed || describes_file(reply);
    if (answer.listed && !request.receive) return answer;

    const std::string location(reply.header("location"));
    const std::optional<Url> target = Url::parse(location, &request.url);
    // Error messages show the target's origin, so the origin must not contain the token.
    if (!target || redacted(target->origin) != target->origin) {
      fail("{} redirects to something other than an http or https URL; check HF_ENDPOINT",
           answer.origin);
    }
    request.url = *target;
    if (target->origin != origin() && std::exchange(sends_token, false)) request.headers.pop_back();
  }
  fail<IoError>("{} redirects more than {} times; check HF_ENDPOINT", origin(), kMostRedirects);
}

FileInfo Client::interpret(const Answer& answer, const std::string& revision,
                           const std::string& file) {
  const Reply& reply = answer.reply;
  const std::string_view code = reply.header("x-error-code");
  FileInfo info{.commit = answer.commit};
  if (reply.status == 404 && code == "EntryNotFound") {
    info.state = FileInfo::State::absent;
  } else if (reply.status == 404 && code.empty() && !answer.listed) {
    info.state = FileInfo::State::unserved;
  } else if (!reply.is_success() && !reply.is_redirect()) {
    refuse(answer, revision, file);
  }
  if (!info.commit.empty() &&
      (!is_hash(info.commit) || (is_hash(revision) && info.commit != revision))) {
    fail("{} gives {} as the commit of revision {}, which it cannot be; check HF_ENDPOINT",
         origin(), quote(redacted(info.commit)), quote(revision));
  }
  return info;
}

void Client::refuse(const Answer& answer, const std::string& revision,
                    const std::string& file) const {
  const int status = answer.reply.status;
  const std::string_view code = answer.reply.header("x-error-code");
  const std::string_view message = answer.reply.header("x-error-message");
  const std::string said = fmt::format("HTTP status {}{}", status,
                                       message.empty() ? "" : ", " + quote(redacted(message)));
  if (code == "RevisionNotFound") {
    fail<RevisionError>("{} has no revision {}; give one of its branches, tags or commits", repo_,
                        quote(revision));
  }
  if (code == "GatedRepo") {
    fail("{0} is gated: ask for access at {1}/{0}, and {2}", repo_, origin(), access_cure());
  }
  if (code == "EgressLimitReached") {
    fail<IoError>("the download quota at {} is used up ({}); try again later", origin(), said);
  }
  const bool from_hub = answer.origin == origin();
  if (from_hub && token_ && status == 401 && message.starts_with("Invalid credentials")) {
    fail("{} does not accept the token in {}; replace it with a current one, or remove it",
         origin(), token_->source);
  }
  if (code == "RepoNotFound" || (from_hub && status == 401)) reject_repo(said);
  if (from_hub && status == 403) {
    fail("{} refuses access to {} ({}); check the id or the folder's path, and {}", origin(), repo_,
         said, access_cure());
  }
  fail<IoError>("cannot get {} of {} from {} ({}); try again later", quote(file), repo_,
                answer.origin, said);
}

void Client::reject_repo(std::string_view why) const {
  fail(
      "{} is neither a folder here nor a model at {} ({}); check the spelling, and if the model is "
      "private, {}",
      quote(repo_), origin(), why, access_cure());
}

void Client::pause(const NetworkError& error, int retry) const {
  if (retry >= (has_answered_ ? static_cast<int>(kPauses.size()) : kRetriesAtFirstContact)) {
    fail<IoError>(
        "cannot get the hub model {} after {} tries: {}; check the network, HF_ENDPOINT "
        "and the proxy settings, and run the command again",
        quote(repo_), retry + 1, error.what());
  }
  std::chrono::milliseconds wait = kPauses.at(retry);
  if (const auto* busy = dynamic_cast<const BusyError*>(&error); busy && busy->retry_after) {
    if (*busy->retry_after > kLongestPause) {
      fail<IoError>("{}; try again in {} s, as it asks", error.what(), busy->retry_after->count());
    }
    wait = *busy->retry_after;
  }
  if (wait >= 1s) reporter_.warn(fmt::format("{}; trying again in {} s", error.what(), wait / 1s));
  std::this_thread::sleep_for(wait);
}

std::string Client::access_cure() const {
  if (!token_) return "set HF_TOKEN to a token that may read it";
  return fmt::format("check that the token in {} may read it", token_->source);
}

std::string Client::redacted(std::string_view text) const {
  // A dummy token such as "x" is not a secret, and would match almost any text.
  constexpr size_t kShortestSecret = 8;
  const bool echoes = token_ && token_->secret.size() >= kShortestSecret &&
                      ascii_lower(text).find(ascii_lower(token_->secret)) != text.npos;
  return std::string(echoes ? "(text that holds the token)" : text);
}

}  // namespace shardfit::hub
