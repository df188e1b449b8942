#include "engine/scheduler.h"

#include <algorithm>

#include "base/error.h"

namespace shardfit {

void check_prompt(std::span<const TokenId> prompt, int64_t vocabulary, int64_t context,
                  std::string_view where) {
  check_tokens(prompt, vocabulary, where);
  if (std::ssize(prompt) < context) return;
  fail(
      "{} has {} tokens, which leaves no room to answer in a context of {}; shorten it or raise "
      "--context",
      where, prompt.size(), context);
}

Scheduler::Scheduler(const Engine& engine, const text::Tokenizer* tokenizer)
    : engine_(engine),
      tokenizer_(tokenizer),
      sampler_(engine.kernels(), engine.runner().model().config.vocabulary) {
  batch_.reserve(engine.runner().runtime_config().chunk_tokens);
  wanted_.reserve(engine.runner().runtime_config().batch);
  last_used_.resize(engine.runner().runtime_config().batch);
}

void Scheduler::admit(Request request) {
  auto started =
      std::make_unique<RunningRequest>(std::move(request), engine_.supervisor, tokenizer_);
  if (!started->done()) running_.push_back(std::move(started));
}

std::span<const TokenId> Scheduler::reusable_part(const RunningRequest& request) const {
  const bool reuse =
      !engine_.runner().model().config.depends_on_length(std::ssize(request.tokens()));
  return request.tokens().first(reuse ? request.first_wanted() : 0);
}

// A request waits if another request is about to compute much of its prompt.
bool Scheduler::should_wait(const RunningRequest& request) const {
  const KvSlots& sequences = engine_.runner().kv_slots();
  const std::span<const TokenId> reusable = reusable_part(request);
  return sequences.can_share() && std::ranges::any_of(running_, [&](const auto& other) {
           if (other->sequence == RunningRequest::kNoSequence) return false;
           const int64_t common =
               std::ranges::mismatch(reusable, other->tokens()).in1 - reusable.begin();
           return common >= sequences.length(other->sequence) + 2 * kPageTokens;
         });
}

// A slot whose cache mostly does not match this request may still serve its own conversation. Such
// a slot only shares its pages, and the least recently used slot is taken instead.
void Scheduler::claim_sequence(RunningRequest& request) {
  KvSlots& sequences = engine_.runner().kv_slots();
  last_used_.resize(sequences.count());
  struct Match {
    SlotId sequence = 0;
    int64_t length = -1;
  };
  Match best;
  Match own;
  Match oldest;
  for (SlotId id = 0; id < sequences.count(); ++id) {
    const Match match{id, sequences.common_prefix(id, reusable_part(request))};
    if (match.length > best.length) best = match;
    if (std::ranges::any_of(running_, [&](const auto& other) { return other->sequence == id; }))
      continue;
    if (oldest.length < 0 || last_used_[id] < last_used_[oldest.sequence]) oldest = match;
    const bool goes_on = 2 * match.length >= sequences.length(id) ||
                         (!sequences.can_share() && match.length >= kPageTokens);
    if (goes_on && match.length > own.length) own = match;
  }
  if (own.length < 0) own = oldest;
  if (sequences.can_share() && best.length / kPageTokens * kPageTokens > own.length) {
    sequences.share_prefix(best.sequence, own.sequence, best.length);
  } else {
    sequences.truncate(own.sequence, own.length);
  }
  request.start(own.sequence, sequences.length(own.sequence));
}

void Scheduler::add_to_batch(RunningRequest& request) {
  Runner& runner = engine_.runner();
  const int64_t first = runner.kv_slots().length(request.sequence);
  const int64_t end = std::min(std::ssize(request.tokens()),
                               first + runner.runtime_config().chunk_tokens - std::ssize(batch_));
  const Range wanted = Range{first, end}.intersect({request.first_wanted(), end});
  for (int64_t position = first; position < end; ++position) {
    batch_.push_back({request.tokens()[position], request.sequence, position,
                      request.known_length(position), wanted.contains(position)});
  }
  if (!wanted.empty()) wanted_.push_back({&request, wanted});
  last_used_[request.sequence] = steps_;
}

// Requests are served in order of arrival. Older requests are decoding and cost one token each, and
// the prompts of newer requests fill the rest of the chunk.
void Scheduler::run_batch() {
  const RuntimeConfig& sizing = engine_.runner().runtime_config();
  batch_.clear();
  wanted_.clear();
  not_finite_.clear();
  // A recovery may have left fewer slots than requests.
  for (const auto& request : std::span(running_).first(std::min(running(), sizing.batch))) {
    if (std::ssize(batch_) == sizing.chunk_tokens) break;
    if (request->sequence == RunningRequest::kNoSequence) {
      if (should_wait(*request)) continue;
      claim_sequence(*request);
    }
    add_to_batch(*request);
  }
  engine_.runner().forward(batch_);
  int64_t first_output = 0;
  for (const auto& [request, positions] : wanted_) {
    reader_ = request;
    try {
      for (int64_t at = positions.begin; at < positions.end; ++at)
        request->read(engine_, first_output + at - positions.begin, at, sampler_);
    } catch (const NotFiniteError&) {
      if (!request->request().on_error || !engine_.supervisor.blames_model()) throw;
      not_finite_.push_back(request);
    }
    first_output += positions.size();
  }
}

void Scheduler::drop(RunningRequest& request, const Error& error) {
  engine_.runner().kv_slots().truncate(request.sequence, 0);
  request.request().on_error(error);
  std::erase_if(wanted_, [&](const Wanted& some) { return some.request == &request; });
  std::erase_if(running_, [&](const auto& some) { return some.get() == &request; });
}

// A paused request gives up its slot. It finds its KV cache again unless the slot was reused.
void Scheduler::pause_and_resume() {
  const auto is_paused = [](const auto& some) {
    return some->request().is_paused && some->request().is_paused();
  };
  for (auto& request : running_) {
    if (!is_paused(request)) continue;
    request->sequence = RunningRequest::kNoSequence;
    paused_.push_back(std::move(request));
  }
  std::erase(running_, nullptr);
  for (auto& request : paused_) {
    if (has_room() && !is_paused(request)) running_.push_back(std::move(request));
  }
  std::erase(paused_, nullptr);
}

void Scheduler::step() {
  for (auto* requests : {&running_, &paused_}) {
    std::erase_if(*requests, [](const auto& some) {
      return some->request().is_cancelled && some->request().is_cancelled();
    });
  }
  if (!running_.empty()) advance_batch();
  pause_and_resume();
}

void Scheduler::advance_batch() {
  ++steps_;
  reader_ = nullptr;
  bool is_sound = false;
  try {
    is_sound = engine_.supervisor.attempt([&] { run_batch(); });
  } catch (const ModelNotFiniteError& error) {
    if (reader_ == nullptr || !reader_->request().on_error) throw;
    drop(*reader_, error);
  }
  if (!is_sound) {
    // Each request claims a slot again, and reruns the tokens that are no longer cached.
    for (const auto& request : running_) request->sequence = RunningRequest::kNoSequence;
    return;
  }
  for (RunningRequest* request : not_finite_) drop(*request, engine_.supervisor.known_fault());
  int64_t outputs = 0;
  for (const Wanted& some : wanted_) outputs += some.positions.size();
  engine_.supervisor.commit_tokens(outputs);
  for (const auto& [request, positions] : wanted_) {
    if (positions.end == std::ssize(request->tokens())) request->advance();
  }
  std::erase_if(running_, [](const auto& request) { return request->done(); });
}

}  // namespace shardfit
