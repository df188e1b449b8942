// Builds the HTTP response to a completion or chat request, whole or as server-sent events.
#pragma once

#include <memory>
#include <vector>

#include "engine/request.h"
#include "server/metrics.h"
#include "server/order.h"
#include "server/wire.h"

namespace shardfit::server {

/// Creates one scheduler request for each choice of a CompletionRequest. Sends their output as a
/// single JSON response or as a stream of events.
class Answer : public std::enable_shared_from_this<Answer> {
 public:
  struct Setting {
    const std::string& model;
    const text::Tokenizer* tokenizer;
    Metrics& metrics;
    Stages& stages;
    const MemoryLimits& limits;
    int64_t context;
  };

  /// Throws InputError if the request needs more memory than the limits allow.
  Answer(Order order, std::shared_ptr<Reply> reply, Clock::time_point arrival,
         const Setting& setting);
  Answer(const Answer&) = delete;
  Answer& operator=(const Answer&) = delete;
  ~Answer();

  bool is_wanted() const { return !is_over_ && !reply_->is_abandoned(); }
  bool has_unstarted() const { return started_ < order_.choices(); }
  bool is_backed_up() const { return reply_->is_backed_up(); }
  /// Returns the scheduler request for the next choice. Its callbacks keep this object alive.
  Request start_next();
  void fail(int status, std::string_view message);

 private:
  struct Choice {
    int64_t index = 0;
    ToolCallParser parser;
    Logprobs logprobs;
    std::string text;  ///< Generated text that has not been sent yet.
    /// Accounts for the choice's tokens while a slow client keeps it out of the batch.
    MemoryPool::Share paused;
    bool has_begun = false;
  };

  int64_t most_new_tokens(const Order::Prompt& prompt) const;
  void reserve_memory();
  std::string too_large() const;
  void add_text(Choice& choice, std::string_view text);
  void finish(Choice& choice, const Generation& generation);
  /// Removes the choice's unsent output and returns it as JSON. `end` is null until the choice
  /// finishes.
  LazyText take(Choice& choice, const Generation* end) const;
  LazyText event(LazyText choice, Json usage = {}) const;
  /// Wraps `choices`, which are already separated by commas, in the top-level response object.
  LazyText envelope(LazyText choices, Json usage) const;
  Json usage() const;

  Order order_;
  std::shared_ptr<Reply> reply_;
  Clock::time_point arrival_;
  Setting setting_;
  std::string id_;
  int64_t created_;
  int64_t started_ = 0;
  int64_t finished_ = 0;
  std::vector<LazyText> choices_;  // Finished choices. Empty when streaming.
  uint64_t held_bytes_ = 0;        // Memory held by `request_` and `choices_`.
  MemoryPool::Share reserved_;
  int64_t cached_tokens_ = 0;
  int64_t generated_tokens_ = 0;
  bool has_output_ = false;
  bool is_over_ = false;
};

}  // namespace shardfit::server
