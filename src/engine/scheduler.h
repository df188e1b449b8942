// Schedules generation requests, with continuous batching, chunked prefill, prefix caching and
// speculative decoding.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "engine/drafter.h"
#include "engine/engine.h"
#include "engine/request.h"
#include "engine/slot_manager.h"

namespace shardfit {

/// Throws if the prompt has invalid tokens, or leaves no room in the context for an answer.
void check_prompt(std::span<const TokenId> prompt, int64_t vocabulary, int64_t context,
                  std::string_view where);

/// Requests join as KV slots become free, and each step mixes their prefill and decode in one
/// forward call. Recovery from a hardware fault empties the KV cache. Each request's tokens so far
/// are then prefilled again.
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
  /// The positions of a request that the current forward call computes.
  struct Slice {
    RunningRequest* request = nullptr;
    Range positions;
    Range outputs;
    Range with_logits;
  };

  int64_t uncached(const RunningRequest& request) const;
  void draft();
  void add_to_batch(RunningRequest& request, int64_t max_batch_tokens);
  void fill_batch();
  void run_batch();
  void advance_batch();
  void drop(RunningRequest& request, const Error& error);
  void pause_and_resume();

  Engine engine_;
  const text::Tokenizer* tokenizer_;
  Sampler sampler_;
  SlotManager slots_;
  std::unique_ptr<Drafter> drafter_;
  std::vector<std::unique_ptr<RunningRequest>> running_;
  std::vector<std::unique_ptr<RunningRequest>> paused_;

  // The state of the current step.
  std::vector<RunningRequest*> ready_;  // The requests that have a slot and pages.
  std::vector<BatchToken> batch_;
  std::vector<Slice> slices_;
  // Requests whose logits in this step are NaN or infinite because of the model, not the hardware.
  std::vector<RunningRequest*> not_finite_;
  RunningRequest* reader_ = nullptr;  // The request whose logits are being read.
};

}  // namespace shardfit
