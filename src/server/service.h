// The OpenAI-compatible routes, and the loop that feeds their requests to the scheduler.
#pragma once

#include <condition_variable>
#include <deque>
#include <list>
#include <mutex>
#include <optional>

#include "engine/scheduler.h"
#include "server/access.h"
#include "server/answer.h"
#include "server/http.h"

namespace shardfit::server {

/// Serves the routes with three threads. The network thread does all socket I/O. A parser thread
/// parses and tokenizes bodies, so that a large body delays neither I/O nor generation. The thread
/// that calls `run` runs the model.
class Service final : HttpHandler {
 public:
  struct Served {
    Engine engine;
    text::PromptEncoder& codec;
    GenerationSettings defaults;
    std::string name;
  };

  explicit Service(const ServeOptions& options);

  const Address& address() const { return http_.address(); }
  /// Serves requests until `stop` is called.
  void run(const Served& served);
  /// Begins shutdown, from any thread. Accepted requests that do not finish within `grace` get
  /// status 503.
  void stop(std::chrono::seconds grace);

 private:
  /// A request whose body has been received but not yet parsed.
  struct Letter {
    std::string path;
    std::string body;
    std::shared_ptr<Reply> reply;
    Clock::time_point arrival;
    MemoryPool::Share memory;
  };

  std::optional<HttpResponse> screen(const HttpRequest& request) override;
  std::string headers_for(const HttpRequest& request) override {
    return access_.cors_headers(request);
  }
  void handle(HttpRequest request, std::shared_ptr<Reply> reply) override;
  HttpResponse refusal(int status, std::string_view message) override {
    return error_response(status, message);
  }
  void count_response(int status) override { metrics_.count_response(status); }

  void read_letters(const Offer& offer, const Answer::Setting& setting);
  /// Returns null if the model has nothing to do, because the request is already answered or
  /// abandoned.
  std::shared_ptr<Answer> read_letter(const Letter& letter, const Offer& offer,
                                      const Answer::Setting& setting);
  void answer_orders(const Served& served, const Answer::Setting& setting);
  void start_choices(Scheduler& scheduler, const MemoryLimits& limits);
  /// Waits until there may be work. Returns false when the server should stop.
  bool await_work(const Scheduler& scheduler, const MemoryLimits& limits);
  /// Returns the first waiting response that may start a choice, or `waiting_.end()`. The caller
  /// must hold `mutex_`.
  std::deque<std::shared_ptr<Answer>>::iterator next_answer(const MemoryLimits& limits);
  void refuse_started(int status, std::string_view message);
  void count_waiting();

  std::optional<uint64_t> max_body_size_;
  Json model_card_;
  Metrics metrics_;
  Stages stages_;
  HttpServer http_;
  Access access_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Clock::time_point> deadline_;  // Set when shutdown begins.
  bool has_stopped_ = false;
  std::list<Letter> letters_;
  std::deque<std::shared_ptr<Answer>> waiting_;
  std::vector<std::weak_ptr<Answer>> started_;  // Used only by the model thread.
};

}  // namespace shardfit::server
