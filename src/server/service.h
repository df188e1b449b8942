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

/// The routes, on three threads: the network's; one that parses and tokenizes bodies, so that a
/// large one holds up neither of the others; and the caller's, which runs the model.
class Service final : HttpHandler {
 public:
  struct Served {
    Engine engine;
    text::Codec& codec;
    GenerationSettings defaults;
    std::string name;
  };

  explicit Service(const ServeOptions& options);

  const Address& address() const { return http_.address(); }
  /// Until `stop`.
  void run(const Served& served);
  /// From any thread. Accepted requests have `grace` to finish, and then get status 503.
  void stop(std::chrono::seconds grace);

 private:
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
  /// Null if nothing is left for the model to do.
  std::shared_ptr<Answer> read_letter(const Letter& letter, const Offer& offer,
                                      const Answer::Setting& setting);
  void answer_orders(const Served& served, const Answer::Setting& setting);
  void start_choices(Scheduler& scheduler, const MemoryLimits& limits);
  /// False once the server is to stop.
  bool await_work(const Scheduler& scheduler, const MemoryLimits& limits);
  /// The next in turn that may start a choice, or the end. It needs the lock.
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
  std::optional<Clock::time_point> deadline_;  // Once it is asked to stop.
  bool has_stopped_ = false;
  std::list<Letter> letters_;
  std::deque<std::shared_ptr<Answer>> waiting_;
  std::vector<std::weak_ptr<Answer>> started_;  // Only for the model's thread.
};

}  // namespace shardfit::server
