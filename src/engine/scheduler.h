// Schedules generation requests with continuous batching, chunked prefill and prefix caching.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "engine/engine.h"
#include "engine/request.h"

namespace shardfit {

/// Throws if the prompt has invalid tokens, or leaves no room in the context for an answer.
void check_prompt(std::span<const TokenId> prompt, int64_t vocabulary, int64_t context,
                  std::string_view where);

/// Requests join as KV slots become free, and each step mixes their prefill and decode in one
/// forward call. A cached prefix is not computed again. Recovery from a hardware fault empties the
/// KV cache. Each request's tokens so far are then prefilled again.
class Scheduler {
 public:
  /// If `tokenizer` is null, requests produce token ids but no text.
  Scheduler(const Engine& engine, const text::Tokenizer* tokenizer);

  /// Returns the number of running requests. A paused request does not count.
  int64_t running() const { return std::ssize(running_); }
  bool has_room() const { return running() < engine_.runner().runtime_config().batch; }
  bool idle() const { return running_.empty() && paused_.empty(); }

  /// `has_room` must be true, and the prompt must have passed `check_prompt`.
  void admit(Request request);
  void step();

 private:
  /// The positions of a request whose logits the current forward call computes.
  struct LogitRequest {
    RunningRequest* request = nullptr;
    Range positions;
  };

  std::span<const TokenId> reusable_part(const RunningRequest& request) const;
  bool should_wait(const RunningRequest& request) const;
  void claim_slot(RunningRequest& request);
  void add_to_batch(RunningRequest& request);
  void run_batch();
  void advance_batch();
  void drop(RunningRequest& request, const Error& error);
  void pause_and_resume();

  Engine engine_;
  const text::Tokenizer* tokenizer_;
  Sampler sampler_;
  std::vector<std::unique_ptr<RunningRequest>> running_;
  std::vector<std::unique_ptr<RunningRequest>> paused_;
  std::vector<BatchToken> batch_;
  std::vector<LogitRequest> logit_requests_;
  // Requests whose logits in this step are NaN or infinite because of the model, not the hardware.
  std::vector<RunningRequest*> not_finite_;
  RunningRequest* reader_ = nullptr;  // The request whose logits are being read.
  std::vector<int64_t> last_used_;    // The step at which each slot was last used.
  int64_t steps_ = 0;
};

}  // namespace shardfit
