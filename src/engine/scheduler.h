#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "engine/engine.h"
#include "engine/request.h"

namespace shardfit {

/// Refuses a prompt that the model cannot take or that leaves no room for an answer.
void check_prompt(std::span<const TokenId> prompt, int64_t vocabulary, int64_t context,
                  std::string_view where);

/// Continuous batching: requests join as sequences come free, and each step mixes their prefill and
/// decode in one forward call. What is already in the cache is not computed again. After a
/// recovery the cache is empty, and is filled again from each request's tokens so far.
class Scheduler {
 public:
  /// Without a tokenizer there is no text.
  Scheduler(const Engine& engine, const text::Tokenizer* tokenizer);

  /// A paused request does not count, and leaves its place in the batch to another.
  int64_t running() const { return std::ssize(running_); }
  bool has_room() const { return running() < engine_.runner().sizing().batch; }
  bool idle() const { return running_.empty() && paused_.empty(); }

  /// Needs room, and a prompt that has passed `check_prompt`.
  void admit(Request request);
  void step();

 private:
  /// The positions of a request whose logits the call gives.
  struct Wanted {
    RunningRequest* request = nullptr;
    Range positions;
  };

  std::span<const TokenId> reusable_part(const RunningRequest& request) const;
  bool should_wait(const RunningRequest& request) const;
  void claim_sequence(RunningRequest& request);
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
  std::vector<Wanted> wanted_;
  std::vector<RunningRequest*> not_finite_;  // In this step, through a known fault of the model.
  RunningRequest* reader_ = nullptr;         // The one whose logits are being read.
  std::vector<int64_t> last_used_;           // For each sequence, by the count of steps.
  int64_t steps_ = 0;
};

}  // namespace shardfit
