// The OpenAI-compatible routes, and the loop that feeds their requests to the scheduler.
#pragma once

#include <condition_variable>
#include <deque>
#include <list>
#include <mutex>
#include <optional>

#include "engine/scheduler.h"
#include "server/access_policy.h"
#include "server/http.h"
#include "server/response_stream.h"

namespace shardfit::server {

/// Serves the routes with three threads. The network thread does all socket I/O. A parser thread
/// parses and tokenizes bodies, so that a large body delays neither I/O nor generation. The thread
/// that calls `run` runs the model.
class Service final : HttpHandler {
 public:
  struct Backend {
    Engine engine;
    text::PromptEncoder& prompt_encoder;
    GenerationSettings defaults;
    std::string name;
  };

  explicit Service(const ServeOptions& options);

  const Address& address() const { return http_.address(); }
  /// Serves requests until `stop` is called.
  void run(const Backend& backend);
  /// Begins shutdown, from any thread. Accepted requests that do not finish within `grace` get
  /// status 503.
  void stop(std::chrono::seconds grace);

 private:
  /// A request whose body has been received but not yet parsed.
  struct PendingRequest {
    std::string path;
    std::string body;
    std::shared_ptr<Reply> reply;
    Clock::time_point arrival;
    MemoryCounter::Reservation memory;
  };

  std::optional<HttpResponse> precheck(const HttpRequest& request) override;
  std::string headers_for(const HttpRequest& request) override {
    return access_.cors_headers(request);
  }
  void handle(HttpRequest request, std::shared_ptr<Reply> reply) override;
  HttpResponse make_error(int status, std::string_view message) override {
    return error_response(status, message);
  }
  void count_response(int status) override { metrics_.count_response(status); }

  void parse_loop(const ServedModel& model, const ResponseStream::Resources& resources);
  /// Returns null if the model has nothing to do, because the request is already answered or
  /// abandoned.
  std::shared_ptr<ResponseStream> parse_request(const PendingRequest& pending,
                                                const ServedModel& model,
                                                const ResponseStream::Resources& resources);
  void run_scheduler(const Backend& backend, const ResponseStream::Resources& resources);
  void start_choices(Scheduler& scheduler, const MemoryLimits& limits);
  /// Waits until there may be work. Returns false when the server should stop.
  bool await_work(const Scheduler& scheduler, const MemoryLimits& limits);
  /// Returns the first waiting response that may submit its next choice to the scheduler, or
  /// `waiting_.end()`. The caller must hold `mutex_`.
  std::deque<std::shared_ptr<ResponseStream>>::iterator next_response(const MemoryLimits& limits);
  void fail_started(int status, std::string_view message);
  void count_waiting();

  std::optional<uint64_t> max_body_size_;
  Json model_card_;
  Metrics metrics_;
  RequestStages stages_;
  HttpServer http_;
  AccessPolicy access_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Clock::time_point> deadline_;  // Set when shutdown begins.
  bool has_stopped_ = false;
  std::list<PendingRequest> pending_;
  std::deque<std::shared_ptr<ResponseStream>> waiting_;
  std::vector<std::weak_ptr<ResponseStream>> started_;  // Used only by the model thread.
};

}  // namespace shardfit::server
