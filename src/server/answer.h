#pragma once

#include <memory>
#include <vector>

#include "engine/request.h"
#include "server/metrics.h"
#include "server/order.h"
#include "server/wire.h"

namespace shardfit::server {

/// Turns an order into requests for the scheduler, and what those give into a response or a stream.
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

  /// An order that would hold more than the limits allow is an InputError.
  Answer(Order order, std::shared_ptr<Reply> reply, Clock::time_point arrival,
         const Setting& setting);
  Answer(const Answer&) = delete;
  Answer& operator=(const Answer&) = delete;
  ~Answer();

  bool is_wanted() const { return !is_over_ && !reply_->is_abandoned(); }
  bool has_unstarted() const { return started_ < order_.choices(); }
  bool is_backed_up() const { return reply_->is_backed_up(); }
  /// Of the next choice. It keeps this alive.
  Request start_next();
  void fail(int status, std::string_view message);

 private:
  struct Choice {
    int64_t index = 0;
    ToolCallParser parser;
    Logprobs logprobs;
    std::string text;          ///< That is not yet sent.
    MemoryPool::Share paused;  ///< Its tokens, while it waits for the client outside the batch.
    bool has_begun = false;
  };

  int64_t most_new_tokens(const Order::Prompt& prompt) const;
  void reserve_memory();
  std::string too_large() const;
  void add_text(Choice& choice, std::string_view text);
  void finish(Choice& choice, const Generation& generation);
  /// All of the choice that is not yet sent.
  LazyText take(Choice& choice, const Generation* end) const;
  LazyText event(LazyText choice, Json usage = {}) const;
  /// `choices` have commas between them.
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
  std::vector<LazyText> choices_;  // Those that have finished, unless it streams.
  uint64_t held_bytes_ = 0;        // Of the order and those choices.
  MemoryPool::Share reserved_;
  int64_t cached_tokens_ = 0;
  int64_t generated_tokens_ = 0;
  bool has_output_ = false;
  bool is_over_ = false;
};

}  // namespace shardfit::server
