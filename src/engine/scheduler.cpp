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
  logit_requests_.reserve(engine.runner().runtime_config().batch);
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
  const KvSlots& kv_slots = engine_.runner().kv_slots();
  const std::span<const TokenId> reusable = reusable_part(request);
  return kv_slots.can_share() && std::ranges::any_of(running_, [&](const auto& other) {
           if (other->slot == RunningRequest::kNoSlot) return false;
           const int64_t common =
               std::ranges::mismatch(reusable, other->tokens()).in1 - reusable.begin();
           return common >= kv_slots.length(other->slot) + 2 * kPageTokens;
         });
}

// A slot whose cache mostly does not match this request may still serve its own conversation. Such
// a slot only shares its pages, and the least recently used slot is taken instead.
void Scheduler::claim_slot(RunningRequest& request) {
  KvSlots& kv_slots = engine_.runner().kv_slots();
  last_used_.resize(kv_slots.count());
  struct Match {
    SlotId slot = 0;
    int64_t length = -1;
  };
  Match best;
  Match own;
  Match oldest;
  for (SlotId id = 0; id < kv_slots.count(); ++id) {
    const Match match{id, kv_slots.common_prefix(id, reusable_part(request))};
    if (match.length > best.length) best = match;
    if (std::ranges::any_of(running_, [&](const auto& other) { return other->slot == id; }))
      continue;
    if (oldest.length < 0 || last_used_[id] < last_used_[oldest.slot]) oldest = match;
    const bool is_continuation = 2 * match.length >= kv_slots.length(id) ||
                                 (!kv_slots.can_share() && match.length >= kPageTokens);
    if (is_continuation && match.length > own.length) own = match;
  }
  if (own.length < 0) own = oldest;
  if (kv_slots.can_share() && best.length / kPageTokens * kPageTokens > own.length) {
    kv_slots.share_prefix(best.slot, own.slot, best.length);
  } else {
    kv_slots.truncate(own.slot, own.length);
  }
  request.start(own.slot, kv_slots.length(own.slot));
}

void Scheduler::add_to_batch(RunningRequest& request) {
  Runner& runner = engine_.runner();
  const int64_t first = runner.kv_slots().length(request.slot);
  const int64_t end = std::min(std::ssize(request.tokens()),
                               first + runner.runtime_config().chunk_tokens - std::ssize(batch_));
  const Range wanted = Range{first, end}.intersect({request.first_wanted(), end});
  for (int64_t position = first; position < end; ++position) {
    batch_.push_back({request.tokens()[position], request.slot, position,
                      request.known_length(position), wanted.contains(position)});
  }
  if (!wanted.empty()) logit_requests_.push_back({&request, wanted});
  last_used_[request.slot] = steps_;
}

// Requests are served in order of arrival. Older requests are decoding and cost one token each, and
// the prompts of newer requests fill the rest of the chunk.
void Scheduler::run_batch() {
  const RuntimeConfig& config = engine_.runner().runtime_config();
  batch_.clear();
  logit_requests_.clear();
  not_finite_.clear();
  // A recovery may have left fewer slots than requests.
  for (const auto& request : std::span(running_).first(std::min(running(), config.batch))) {
    if (std::ssize(batch_) == config.chunk_tokens) break;
    if (request->slot == RunningRequest::kNoSlot) {
      if (should_wait(*request)) continue;
      claim_slot(*request);
    }
    add_to_batch(*request);
  }
  engine_.runner().forward(batch_);
  int64_t first_output = 0;
  for (const auto& [request, positions] : logit_requests_) {
    reader_ = request;
    try {
      for (int64_t at = positions.begin; at < positions.end; ++at)
        request->read_logits(engine_, first_output + at - positions.begin, at, sampler_);
    } catch (const NotFiniteError&) {
      if (!request->request().on_error || !engine_.supervisor.blames_model()) throw;
      not_finite_.push_back(request);
    }
    first_output += positions.size();
  }
}

void Scheduler::drop(RunningRequest& request, const Error& error) {
  engine_.runner().kv_slots().truncate(request.slot, 0);
  request.request().on_error(error);
  std::erase_if(logit_requests_,
                [&](const LogitRequest& entry) { return entry.request == &request; });
  std::erase_if(running_, [&](const auto& entry) { return entry.get() == &request; });
}

// A paused request gives up its slot. It finds its KV cache again unless the slot was reused.
void Scheduler::pause_and_resume() {
  const auto is_paused = [](const auto& entry) {
    return entry->request().is_paused && entry->request().is_paused();
  };
  for (auto& request : running_) {
    if (!is_paused(request)) continue;
    request->slot = RunningRequest::kNoSlot;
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
    std::erase_if(*requests, [](const auto& entry) {
      return entry->request().is_cancelled && entry->request().is_cancelled();
    });
  }
  if (!running_.empty()) advance_batch();
  pause_and_resume();
}

void Scheduler::advance_batch() {
  ++steps_;
  reader_ = nullptr;
  bool succeeded = false;
  try {
    succeeded = engine_.supervisor.attempt([&] { run_batch(); });
  } catch (const ModelNotFiniteError& error) {
    if (reader_ == nullptr || !reader_->request().on_error) throw;
    drop(*reader_, error);
  }
  if (!succeeded) {
    // Each request claims a slot again, and reruns the tokens that are no longer cached.
    for (const auto& request : running_) request->slot = RunningRequest::kNoSlot;
    return;
  }
  for (RunningRequest* request : not_finite_) drop(*request, engine_.supervisor.known_fault());
  int64_t outputs = 0;
  for (const LogitRequest& entry : logit_requests_) outputs += entry.positions.size();
  engine_.supervisor.commit_tokens(outputs);
  for (const auto& [request, positions] : logit_requests_) {
    if (positions.end == std::ssize(request->tokens())) request->advance();
  }
  std::erase_if(running_, [](const auto& request) { return request->done(); });
}

}  // namespace shardfit
