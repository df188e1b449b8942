#pragma once

#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "engine/engine.h"
#include "engine/generation_settings.h"
#include "text/tokenizer.h"

namespace shardfit {

struct Request {
  std::vector<TokenId> prompt;
  GenerationSettings settings;
  /// Each piece is valid UTF-8, and the pieces joined are the result's text.
  std::function<void(std::string_view)> on_text;
  std::function<void(Generation)> on_done;
};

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
  ~Scheduler();

  bool has_room() const { return std::ssize(running_) < engine_.runner().sizing().batch; }
  bool idle() const { return running_.empty(); }

  /// Needs room, and a prompt that has passed `check_prompt`.
  void admit(Request request);
  void step();

 private:
  class Job;

  SequenceId claim_sequence(std::span<const TokenId> prompt);
  void add_to_batch(Job& job);
  void pick_tokens();

  Engine engine_;
  const text::Tokenizer* tokenizer_;
  Sampler sampler_;
  std::vector<std::unique_ptr<Job>> running_;
  std::vector<BatchToken> batch_;
  std::vector<Job*> sampling_;
};

}  // namespace shardfit
