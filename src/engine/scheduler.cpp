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
      sampler_(engine.kernels(), engine.runner().model().config.vocabulary),
      slots_(engine),
      drafter_(make_drafter(engine)) {
  const RuntimeConfig& config = engine.runner().runtime_config();
  batch_.reserve(config.chunk_tokens);
  ready_.reserve(config.batch);
  slices_.reserve(config.batch);
}

void Scheduler::admit(Request request) {
  auto started =
      std::make_unique<RunningRequest>(std::move(request), engine_.supervisor, tokenizer_);
  if (!started->done()) running_.push_back(std::move(started));
}

int64_t Scheduler::uncached(const RunningRequest& request) const {
  return std::ssize(request.tokens()) - engine_.runner().kv_pool().length(request.slot);
}

// Recurrent state can only return to its snapshot from before the drafts. The accepted tokens then
// run again in the next step. Once too many have piled up, a step without drafts clears them.
void Scheduler::draft() {
  const Plan& plan = engine_.supervisor.plan();
  if (!drafter_ || !plan.speculation) return;
  const RuntimeConfig& config = engine_.runner().runtime_config();
  KvPool& kv_pool = engine_.runner().kv_pool();
  const int64_t count =
      std::max<int64_t>(1, std::ranges::count_if(ready_, &RunningRequest::is_decoding));
  const int64_t limit = std::min(config.max_draft_tokens, config.logit_rows / count - 1);
  const double verify = plan.speculation->verify_cost;
  const double step = verify + (1 - verify) / static_cast<double>(count);
  const DraftCosts costs{step, step * plan.speculation->draft_cost,
                         kv_pool.is_recurrent() ? 2 * verify : verify};
  const bool is_fixed = plan.draft_tokens.has_value();

  for (RunningRequest* request : ready_) {
    const int64_t repeated = uncached(*request) - 1;
    const bool is_behind = repeated > (kv_pool.is_recurrent() ? 2 * kMaxDraftTokens : 0) ||
                           (!is_fixed && static_cast<double>(repeated) * verify > step / 4);
    if (!request->is_decoding() || is_behind || limit <= 0) continue;
    request->begin_drafting(limit, costs, is_fixed);
    if (!kv_pool.reserve(request->slot, std::ssize(request->tokens()) + request->draft_limit()))
      request->stop_drafting();
  }
  drafter_->draft(ready_, sampler_);
}

void Scheduler::add_to_batch(RunningRequest& request, int64_t max_batch_tokens) {
  KvPool& kv_pool = engine_.runner().kv_pool();
  const int64_t first = kv_pool.length(request.slot);
  int64_t end =
      std::min(std::ssize(request.with_drafts()), first + max_batch_tokens - std::ssize(batch_));
  request.cut_drafts(end);
  if (end <= first) return;
  // The next turn of a chat may drop the prompt's last tokens, which open the model's reasoning.
  constexpr int64_t kUnstableTokens = 8;
  const int64_t stable = std::ssize(request.request().prompt) - kUnstableTokens;
  if (kv_pool.has(Snapshot::prompt) && stable >= 2 * kPageTokens) {
    if (first < stable) end = std::min(end, stable);
    if (first == stable) kv_pool.save(request.slot, Snapshot::prompt);
  }
  if (request.drafts() > 0) kv_pool.save(request.slot, Snapshot::draft);

  const Range wanted = Range{first, end}.intersect({request.first_wanted(), end});
  const Range outputs = drafter_ && drafter_->reads_hidden_states() ? Range{first, end} : wanted;
  for (int64_t position = first; position < end; ++position) {
    batch_.push_back({request.with_drafts()[position], request.slot, position,
                      request.known_length(position), outputs.contains(position)});
  }
  slices_.push_back({&request, {first, end}, outputs, wanted});
}

// Decoding requests and short prompts go first, in order of arrival. A prompt of several chunks
// takes the rest, but only a small slice while others wait for the call. With offloaded weights a
// small call is hardly faster, so the prompt then fills the chunk. Otherwise attention makes late
// chunks slow, so they are halved if a new request could be waiting.
void Scheduler::fill_batch() {
  constexpr int64_t kSliceTokens = 96;
  constexpr int64_t kLatePosition = 2048;
  constexpr int64_t kLateTokens = 256;
  const int64_t chunk = engine_.runner().runtime_config().chunk_tokens;
  const auto is_long = [&](const RunningRequest* request) {
    return request->uncached_at_start() > chunk &&
           uncached(*request) > std::min(chunk, kSliceTokens);
  };
  const int64_t kept = std::ranges::any_of(ready_, is_long) ? std::min(chunk / 4, kSliceTokens) : 0;
  for (RunningRequest* request : ready_) {
    if (!is_long(request)) add_to_batch(*request, chunk - kept);
  }
  const bool offloads = engine_.supervisor.plan().offloaded_bytes > 0;
  const int64_t limit =
      offloads || batch_.empty() ? chunk : std::min(chunk, std::ssize(batch_) + kSliceTokens);
  for (RunningRequest* request : ready_) {
    if (!is_long(request)) continue;
    const bool is_late = engine_.runner().kv_pool().length(request->slot) >= kLatePosition;
    add_to_batch(*request,
                 is_late && !offloads && has_room() ? std::min(limit, kLateTokens) : limit);
  }
}

void Scheduler::run_batch() {
  batch_.clear();
  slices_.clear();
  not_finite_.clear();
  for (const auto& request : running_) request->begin_step();
  // A recovery may have left fewer slots than requests.
  const int64_t slots = engine_.runner().runtime_config().batch;
  slots_.assign(std::span(running_).first(std::min(running(), slots)), ready_);
  draft();
  fill_batch();
  engine_.runner().forward(batch_);
  int64_t first_output = 0;
  for (const auto& [request, positions, outputs, wanted] : slices_) {
    if (drafter_) drafter_->observe(*request, positions, first_output);
    reader_ = request;
    try {
      for (int64_t at = wanted.begin; at < wanted.end; ++at) {
        if (!request->read_logits(engine_, first_output + at - outputs.begin, at, sampler_)) break;
      }
    } catch (const NotFiniteError&) {
      if (!request->request().on_error || !engine_.supervisor.blames_model()) throw;
      not_finite_.push_back(request);
    }
    first_output += outputs.size();
  }
}

void Scheduler::drop(RunningRequest& request, const Error& error) {
  engine_.runner().kv_pool().free(request.slot);
  request.request().on_error(error);
  std::erase_if(slices_, [&](const Slice& slice) { return slice.request == &request; });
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
  for (const Slice& slice : slices_)
    outputs += slice.with_logits.size() - slice.request->rejected_drafts();
  engine_.supervisor.commit_tokens(outputs);
  KvPool& kv_pool = engine_.runner().kv_pool();
  for (const Slice& slice : slices_) {
    RunningRequest* const request = slice.request;
    const bool has_drafts = request->drafts() > 0;
    if (slice.positions.end >= std::ssize(request->tokens())) request->advance();
    if (has_drafts) kv_pool.rollback(request->slot, std::ssize(request->tokens()) - 1);
    kv_pool.commit(request->slot);
  }
  std::erase_if(running_, [](const auto& request) { return request->done(); });
}

}  // namespace shardfit
