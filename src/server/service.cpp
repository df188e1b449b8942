#include "server/service.h"

#include <openssl/crypto.h>

#include <ctime>
#include <thread>

#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"
#include "hub/checksum.h"

namespace shardfit::server {
namespace {

constexpr std::string_view kHealth = "/health";
constexpr std::string_view kMetrics = "/metrics";
constexpr std::string_view kModels = "/v1/models";
constexpr std::string_view kCompletions = "/v1/completions";
constexpr std::string_view kChat = "/v1/chat/completions";
constexpr std::string_view kTokenize = "/tokenize";
constexpr std::string_view kDetokenize = "/detokenize";
constexpr const char* kStopping = "the server is stopping";

/// Null for a path that is no route.
const char* method_of(std::string_view path) {
  if (path == kHealth || path == kMetrics || path == kModels || path.starts_with("/v1/models/"))
    return "GET";
  return path == kCompletions || path == kChat || path == kTokenize || path == kDetokenize
             ? "POST"
             : nullptr;
}

// Digests have one length, so comparing them tells nothing of the key's.
std::string digest_of_key(std::string_view key) {
  hub::Digest digest(hub::Digest::Kind::sha256);
  digest.update(key);
  return digest.hex();
}

}  // namespace

Service::Service(const std::string& host, int port, const std::string& api_key)
    : key_digest_(api_key.empty() ? "" : digest_of_key(trim(api_key))), http_(host, port, *this) {
  if (!api_key.empty() && trim(api_key).empty()) fail("--api-key is only white space");
}

bool Service::is_authorized(std::string_view header) const {
  constexpr std::string_view kScheme = "bearer ";
  if (key_digest_.empty()) return true;
  if (ascii_lower(header.substr(0, kScheme.size())) != kScheme) return false;
  const std::string given = digest_of_key(trim(header.substr(kScheme.size())));
  return CRYPTO_memcmp(given.data(), key_digest_.data(), given.size()) == 0;
}

std::optional<HttpResponse> Service::screen(const HttpRequest& request) {
  if (request.path != kHealth && !is_authorized(request.authorization)) {
    return error_response(
        401, "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'");
  }
  const char* method = method_of(request.path);
  if (method == nullptr) return error_response(404, "there is no route " + quote(request.path));
  if ((request.method == "HEAD" ? "GET" : request.method) == method) return std::nullopt;
  return error_response(405, fmt::format("{} takes only {}", quote(request.path), method));
}

void Service::handle(HttpRequest request, std::shared_ptr<Reply> reply) {
  if (request.path == kHealth) return reply->send({200, R"({"status":"ok"})"});
  if (request.path == kMetrics)
    return reply->send({200, metrics_.text(), "text/plain; version=0.0.4"});
  if (request.path == kModels) {
    return reply->send(
        {200, Json(Json::Object{{"object", "list"}, {"data", Json::Array{model_card_}}}).dump()});
  }
  if (request.method != "POST") return reply->send({200, model_card_.dump()});

  const std::lock_guard lock(mutex_);
  if (is_stopping_) return reply->send(error_response(503, kStopping));
  if (metrics_.waiting >= limits::kWaitingRequests ||
      letter_bytes_ + request.body.size() > limits::kUnreadBodyBytes) {
    return reply->send(error_response(
        429, fmt::format("the limit of {} waiting requests, or of {} MiB in their bodies, is "
                         "reached; try again later",
                         limits::kWaitingRequests, limits::kUnreadBodyBytes / kMiB)));
  }
  letter_bytes_ += request.body.size();
  letters_.push_back({std::move(request), std::move(reply), Clock::now()});
  count_waiting();
  changed_.notify_all();
}

void Service::count_waiting() {
  metrics_.waiting = std::ssize(letters_) + std::ssize(waiting_);
}

void Service::read_letters(const Offer& offer, const Answer::Setting& setting) {
  for (std::unique_lock lock(mutex_);;) {
    changed_.wait(lock, [&] { return is_stopping_ || !letters_.empty(); });
    if (is_stopping_) return;
    const Letter& letter = letters_.front();  // It stays in place while others are added.
    lock.unlock();
    std::shared_ptr<Answer> answer;
    try {
      answer = read_letter(letter, offer, setting);
    } catch (const InputError& error) {
      letter.reply->send(error_response(400, error.what()));
    } catch (const std::exception& error) {
      letter.reply->send(error_response(500, error.what()));
    }
    lock.lock();
    letter_bytes_ -= letter.request.body.size();
    letters_.pop_front();
    // Under the same lock, or the request would count twice against the limit of waiting ones.
    if (answer) waiting_.push_back(std::move(answer));
    count_waiting();
    changed_.notify_all();
  }
}

std::shared_ptr<Answer> Service::read_letter(const Letter& letter, const Offer& offer,
                                             const Answer::Setting& setting) {
  if (letter.reply->is_abandoned()) {
    ++metrics_.cancelled;
    return nullptr;
  }
  const std::string& path = letter.request.path;
  const Json body = Json::parse(letter.request.body, "the request", limits::kBodyValues);
  if (path == kTokenize || path == kDetokenize) {
    letter.reply->send({200, (path == kTokenize ? tokenize : detokenize)(body, offer).dump()});
    return nullptr;
  }
  return std::make_shared<Answer>((path == kChat ? read_chat : read_completion)(body, offer),
                                  letter.reply, letter.arrival, setting);
}

std::shared_ptr<Answer> Service::next_answer(bool waits) {
  std::unique_lock lock(mutex_);
  if (waits) changed_.wait(lock, [&] { return is_stopping_ || !waiting_.empty(); });
  if (waiting_.empty()) return nullptr;
  std::shared_ptr<Answer> answer = std::move(waiting_.front());
  waiting_.pop_front();
  return answer;
}

void Service::answer_orders(const Served& served, const text::Tokenizer* tokenizer) {
  Scheduler scheduler(served.engine, tokenizer);
  while (!is_stopping_) {
    while (scheduler.has_room()) {
      const std::shared_ptr<Answer> answer = next_answer(scheduler.idle());
      if (!answer) break;
      std::erase_if(started_, [](const auto& earlier) { return earlier.expired(); });
      if (answer->is_wanted()) scheduler.admit(answer->start_next());
      const std::lock_guard lock(mutex_);
      // To the back, so that a request of many prompts does not keep the others waiting.
      if (answer->is_wanted() && answer->has_unstarted()) waiting_.push_back(answer);
      started_.push_back(answer);
      count_waiting();
    }
    metrics_.running = scheduler.running();
    try {
      scheduler.step();
    } catch (const std::exception& error) {
      refuse_started(500, error.what());
      throw;
    }
    metrics_.running = scheduler.running();
    metrics_.recoveries = std::ssize(served.engine.supervisor.recoveries());
    const std::lock_guard lock(mutex_);
    std::erase_if(waiting_, [](const auto& answer) { return !answer->is_wanted(); });
    count_waiting();
  }
  refuse_started(503, kStopping);
}

void Service::refuse_started(int status, std::string_view message) {
  for (const std::weak_ptr<Answer>& started : started_) {
    if (const std::shared_ptr<Answer> answer = started.lock()) answer->fail(status, message);
  }
}

void Service::run(const Served& served) {
  const text::Tokenizer* tokenizer =
      served.codec.has_tokenizer() ? &served.codec.tokenizer() : nullptr;
  served.codec.has_template();  // Loading may warn, which is for this thread.
  const Offer offer{served.codec, served.defaults, served.engine.runner().model().spec.vocabulary,
                    served.engine.supervisor.plan().context};
  const Answer::Setting setting{served.name, tokenizer, metrics_};
  model_card_ = Json::Object{{"id", served.name},
                             {"object", "model"},
                             {"created", std::time(nullptr)},
                             {"owned_by", "shardfit"},
                             {"max_model_len", offer.context}};
  http_.start();
  std::thread reader([&] { read_letters(offer, setting); });
  std::exception_ptr error;
  try {
    answer_orders(served, tokenizer);
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  stop();
  reader.join();
  for (const Letter& letter : letters_) letter.reply->send(error_response(503, kStopping));
  for (const std::shared_ptr<Answer>& answer : waiting_) answer->fail(503, kStopping);
  http_.stop();
  letters_.clear();
  waiting_.clear();
  if (error) std::rethrow_exception(error);
}

void Service::stop() {
  const std::lock_guard lock(mutex_);
  is_stopping_ = true;
  changed_.notify_all();
}

}  // namespace shardfit::server
