// Builds the HTTP response to a completion or chat request, whole or as server-sent events.
#pragma once

#include <memory>
#include <vector>

#include "engine/request.h"
#include "server/completion_request.h"
#include "server/metrics.h"
#include "server/openai_json.h"

namespace shardfit::server {

/// Creates one scheduler request for each choice of a CompletionRequest. Sends their output as a
/// single JSON response or as a stream of events.
class ResponseStream : public std::enable_shared_from_this<ResponseStream> {
 public:
  struct Resources {
    const std::string& model_name;
    const text::Tokenizer* tokenizer;
    Metrics& metrics;
    RequestStages& stages;
    const MemoryLimits& limits;
    int64_t context;
  };

  /// Throws InputError if the request needs more memory than the limits allow.
  ResponseStream(CompletionRequest request, std::shared_ptr<Reply> reply, Clock::time_point arrival,
                 const Resources& resources);
  ResponseStream(const ResponseStream&) = delete;
  ResponseStream& operator=(const ResponseStream&) = delete;
  ~ResponseStream();

  bool is_wanted() const { return !is_done_ && !reply_->is_abandoned(); }
  bool has_unstarted() const { return started_ < request_.choices(); }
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
    /// Counts the memory of the choice's tokens while it is paused for a slow client.
    MemoryCounter::Reservation paused;
    bool has_begun = false;
  };

  int64_t new_token_limit(const CompletionRequest::Prompt& prompt) const;
  void reserve_memory();
  std::string too_large_message() const;
  void add_text(Choice& choice, std::string_view text);
  void finish(Choice& choice, const Generation& generation);
  /// Removes the choice's unsent output and returns it as JSON. `end` is null until the choice
  /// finishes.
  LazyText take(Choice& choice, const Generation* end) const;
  LazyText event(LazyText choice, Json usage = {}) const;
  /// Wraps `choices`, which are already separated by commas, in the top-level response object.
  LazyText envelope(LazyText choices, Json usage) const;
  Json usage() const;

  CompletionRequest request_;
  std::shared_ptr<Reply> reply_;
  Clock::time_point arrival_;
  Resources resources_;
  std::string id_;
  int64_t created_;
  int64_t started_ = 0;
  int64_t finished_ = 0;
  std::vector<LazyText> choices_;  // Finished choices. Empty when streaming.
  uint64_t held_bytes_ = 0;        // Memory held by `request_` and `choices_`.
  MemoryCounter::Reservation reserved_;
  int64_t cached_tokens_ = 0;
  int64_t generated_tokens_ = 0;
  bool has_output_ = false;
  bool is_done_ = false;
};

}  // namespace shardfit::server
