#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>

#include "engine/scheduler.h"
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

  Service(const std::string& host, int port, const std::string& api_key);

  const Address& address() const { return http_.address(); }
  /// Until `stop`.
  void run(const Served& served);
  void stop();

 private:
  struct Letter {
    HttpRequest request;
    std::shared_ptr<Reply> reply;
    Clock::time_point arrival;
  };

  std::optional<HttpResponse> screen(const HttpRequest& request) override;
  void handle(HttpRequest request, std::shared_ptr<Reply> reply) override;
  HttpResponse refusal(int status, std::string_view message) override {
    return error_response(status, message);
  }
  void count_response(int status) override { metrics_.count_response(status); }

  bool is_authorized(std::string_view header) const;
  void read_letters(const Offer& offer, const Answer::Setting& setting);
  /// Null if nothing is left for the model to do.
  std::shared_ptr<Answer> read_letter(const Letter& letter, const Offer& offer,
                                      const Answer::Setting& setting);
  void answer_orders(const Served& served, const text::Tokenizer* tokenizer);
  /// The next that has a choice to start, in turn. With `waits`, null only when stopping.
  std::shared_ptr<Answer> next_answer(bool waits);
  void refuse_started(int status, std::string_view message);
  void count_waiting();

  std::string key_digest_;  // Empty without a key.
  Json model_card_;
  Metrics metrics_;
  HttpServer http_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<bool> is_stopping_ = false;
  std::deque<Letter> letters_;
  uint64_t letter_bytes_ = 0;
  std::deque<std::shared_ptr<Answer>> waiting_;
  std::vector<std::weak_ptr<Answer>> started_;  // Only for the model's thread.
};

}  // namespace shardfit::server
