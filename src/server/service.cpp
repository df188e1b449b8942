#include "server/service.h"

#include <malloc.h>

#include <algorithm>
#include <ctime>
#include <thread>

#include "base/error.h"
#include "base/limits.h"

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
/// How often a thread that is blocked by backpressure checks again for free memory.
constexpr std::chrono::milliseconds kBackpressurePoll{10};

/// Returns the HTTP method of a route, or null for an unknown path.
const char* method_of(std::string_view path) {
  if (path == kHealth || path == kMetrics || path == kModels || path.starts_with("/v1/models/"))
    return "GET";
  return path == kCompletions || path == kChat || path == kTokenize || path == kDetokenize
             ? "POST"
             : nullptr;
}

/// Counts JSON values. A tool call's arguments are JSON inside a string and are parsed later, so
/// they count too. Each value in that string follows a comma or an opening bracket.
int64_t count_values(const Json& value, std::string_view key = "") {
  int64_t count = 1;
  if (const auto* items = value.get_if<Json::Array>()) {
    for (const Json& item : *items) count += count_values(item);
  } else if (const auto* members = value.get_if<Json::Object>()) {
    for (const auto& [name, member] : *members) count += count_values(member, name);
  } else if (const auto* text = value.get_if<std::string>();
             text != nullptr && key == "arguments") {
    count += std::ranges::count_if(*text, [](char c) { return c == ',' || c == '[' || c == '{'; });
  }
  return count;
}

Json parse_body(std::string_view text, int64_t max_values) {
  Json body = Json::parse(text, "the request", max_values);
  if (count_values(body) > max_values)
    fail("the request and its tool calls have more than the limit of {} values", max_values);
  return body;
}

}  // namespace

Service::Service(const ServeOptions& options)
    : max_body_size_(options.max_body_size),
      http_(options.host, options.port, *this, stages_),
      access_(options, http_.address()) {
  constexpr int kDay = 24 * 3600;
  check_in_range("--shutdown-timeout", options.shutdown_timeout, 0, kDay);
  MemoryLimits::check(max_body_size_);
}

std::optional<HttpResponse> Service::precheck(const HttpRequest& request) {
  if (const auto reason = access_.rejection_reason(request)) return error_response(403, *reason);
  if (is_preflight(request)) return std::nullopt;
  if (request.path != kHealth && !access_.has_key(request)) {
    return error_response(
        401, "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'");
  }
  const char* method = method_of(request.path);
  if (method == nullptr) return error_response(404, "there is no route " + quote(request.path));
  if ((request.method == "HEAD" ? "GET" : request.method) == method) return std::nullopt;
  return error_response(405, fmt::format("{} takes only {}", quote(request.path), method));
}

void Service::handle(HttpRequest request, std::shared_ptr<Reply> reply) {
  if (is_preflight(request)) return reply->send({204});
  if (request.path == kMetrics)
    return reply->send({200, metrics_.text(), "text/plain; version=0.0.4"});
  if (request.path == kModels) {
    return reply->send(
        {200, Json(Json::Object{{"object", "list"}, {"data", Json::Array{model_card_}}}).dump()});
  }
  if (request.method != "POST" && request.path != kHealth)
    return reply->send({200, model_card_.dump()});

  const std::lock_guard lock(mutex_);
  if (deadline_) return reply->send(error_response(503, kStopping));
  if (request.path == kHealth) return reply->send({200, R"({"status":"ok"})"});
  if (metrics_.waiting >= limits::kWaitingRequests) {
    return reply->send(error_response(
        429, fmt::format("the limit of {} waiting requests is reached; try again later",
                         limits::kWaitingRequests)));
  }
  MemoryCounter::Reservation memory(stages_.unparsed, request.body.size());
  pending_.push_back({std::move(request.path), std::move(request.body), std::move(reply),
                      Clock::now(), std::move(memory)});
  count_waiting();
  changed_.notify_all();
}

void Service::count_waiting() {
  metrics_.waiting = std::ssize(pending_) + std::ssize(waiting_);
}

void Service::parse_loop(const ServedModel& model, const ResponseStream::Resources& resources) {
  for (std::unique_lock lock(mutex_);;) {
    changed_.wait(lock, [&] { return has_stopped_ || !pending_.empty(); });
    if (has_stopped_) return;
    if (stages_.queued.used() + stages_.unsent.used() >= resources.limits.queued_bytes()) {
      metrics_.cancelled +=
          pending_.remove_if([](const PendingRequest& some) { return some.reply->is_abandoned(); });
      count_waiting();
      changed_.wait_for(lock, kBackpressurePoll);
      continue;
    }
    // List entries stay in place while others are added.
    const PendingRequest& pending = pending_.front();
    lock.unlock();
    std::shared_ptr<ResponseStream> response;
    try {
      response = parse_request(pending, model, resources);
    } catch (const InputError& error) {
      pending.reply->send(error_response(400, error.what()));
    } catch (const std::exception& error) {
      pending.reply->send(error_response(500, error.what()));
    }
    // Otherwise the allocator would keep a large body's freed memory on top of the next body's.
    if (pending.body.size() > 256 * kKiB) ::malloc_trim(0);
    lock.lock();
    pending_.pop_front();
    // This shares a lock with `pop_front`, so that the request never counts twice as waiting.
    if (response) waiting_.push_back(std::move(response));
    count_waiting();
    changed_.notify_all();
  }
}

std::shared_ptr<ResponseStream> Service::parse_request(const PendingRequest& pending,
                                                       const ServedModel& model,
                                                       const ResponseStream::Resources& resources) {
  if (pending.reply->is_abandoned()) {
    ++metrics_.cancelled;
    return nullptr;
  }
  const std::string& path = pending.path;
  const Json body = parse_body(pending.body, resources.limits.body_values());
  if (path == kTokenize) {
    std::vector<TokenId> ids = tokenize(body, model);
    LazyText json =
        unclosed_object(Json::Object{{"count", ids.size()}, {"max_model_len", model.context}});
    json.add(R"(,"tokens":)").add(ids_json(std::move(ids))).add("}");
    pending.reply->send({200, std::move(json)});
    return nullptr;
  }
  if (path == kDetokenize) {
    const std::string text = Json(detokenize(body, model)).dump();
    LazyText json(R"({"prompt":)");
    json.add(text).add(R"(,"content":)").add(text).add("}");
    pending.reply->send({200, std::move(json)});
    return nullptr;
  }
  return std::make_shared<ResponseStream>(
      (path == kChat ? read_chat : read_completion)(body, model), pending.reply, pending.arrival,
      resources);
}

std::deque<std::shared_ptr<ResponseStream>>::iterator Service::next_response(
    const MemoryLimits& limits) {
  if (stages_.unsent.used() >= limits.unsent_bytes()) return waiting_.end();
  return std::ranges::find_if_not(waiting_, &ResponseStream::is_backed_up);
}

bool Service::await_work(const Scheduler& scheduler, const MemoryLimits& limits) {
  std::unique_lock lock(mutex_);
  std::erase_if(waiting_, [](const auto& response) { return !response->is_wanted(); });
  count_waiting();
  const bool is_empty = scheduler.idle() && waiting_.empty() && pending_.empty();
  if (deadline_ && (is_empty || Clock::now() >= *deadline_)) return false;
  if (is_empty) {
    changed_.wait(lock);
  } else if (scheduler.running() == 0 && next_response(limits) == waiting_.end()) {
    changed_.wait_for(lock, kBackpressurePoll);
  }
  return true;
}

void Service::start_choices(Scheduler& scheduler, const MemoryLimits& limits) {
  for (std::unique_lock lock(mutex_); scheduler.has_room();) {
    const auto next = next_response(limits);
    if (next == waiting_.end()) return;
    const std::shared_ptr<ResponseStream> response = std::move(*next);
    waiting_.erase(next);
    lock.unlock();
    std::erase_if(started_, [&](const auto& earlier) {
      return earlier.expired() || earlier.lock() == response;
    });
    started_.push_back(response);
    if (response->is_wanted()) scheduler.admit(response->start_next());
    lock.lock();
    // Requests take turns, so that a request with many prompts does not starve the others.
    if (response->is_wanted() && response->has_unstarted()) waiting_.push_back(response);
    count_waiting();
  }
}

void Service::run_scheduler(const Backend& backend, const ResponseStream::Resources& resources) {
  Scheduler scheduler(backend.engine, resources.tokenizer);
  while (await_work(scheduler, resources.limits)) {
    start_choices(scheduler, resources.limits);
    metrics_.running = scheduler.running();
    try {
      scheduler.step();
    } catch (const std::exception& error) {
      fail_started(500, error.what());
      throw;
    }
    metrics_.running = scheduler.running();
    metrics_.recoveries = std::ssize(backend.engine.supervisor.recoveries());
  }
  fail_started(503, kStopping);
}

void Service::fail_started(int status, std::string_view message) {
  for (const std::weak_ptr<ResponseStream>& started : started_) {
    if (const std::shared_ptr<ResponseStream> response = started.lock())
      response->fail(status, message);
  }
}

void Service::run(const Backend& backend) {
  const text::Tokenizer* tokenizer =
      backend.prompt_encoder.has_tokenizer() ? &backend.prompt_encoder.tokenizer() : nullptr;
  // Loading may warn, and warnings must come from this thread.
  backend.prompt_encoder.has_template();
  const ServedModel model{backend.prompt_encoder, backend.defaults,
                          backend.engine.runner().model().config.vocabulary,
                          backend.engine.supervisor.plan().context};
  const MemoryLimits limits(max_body_size_, model.context);
  const ResponseStream::Resources resources{backend.name, tokenizer, metrics_,
                                            stages_,      limits,    model.context};
  model_card_ = Json::Object{{"id", backend.name},
                             {"object", "model"},
                             {"created", std::time(nullptr)},
                             {"owned_by", "shardfit"},
                             {"max_model_len", model.context}};
  http_.start(limits);
  std::thread reader([&] { parse_loop(model, resources); });
  std::exception_ptr error;
  try {
    run_scheduler(backend, resources);
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  std::unique_lock lock(mutex_);
  const Clock::time_point deadline = deadline_.value_or(Clock::now());
  deadline_ = deadline;
  has_stopped_ = true;
  changed_.notify_all();
  lock.unlock();
  reader.join();
  for (const PendingRequest& pending : pending_)
    pending.reply->send(error_response(503, kStopping));
  for (const std::shared_ptr<ResponseStream>& response : waiting_) response->fail(503, kStopping);
  // Even after the deadline, the error responses get a second to be sent.
  http_.stop(std::max(deadline, Clock::now() + std::chrono::seconds(1)));
  pending_.clear();
  waiting_.clear();
  if (error) std::rethrow_exception(error);
}

void Service::stop(std::chrono::seconds grace) {
  http_.close_port();
  const std::lock_guard lock(mutex_);
  deadline_ = std::min(deadline_.value_or(Clock::time_point::max()), Clock::now() + grace);
  changed_.notify_all();
}

}  // namespace shardfit::server
