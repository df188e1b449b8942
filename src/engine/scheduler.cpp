#include "engine/scheduler.h"

#include <algorithm>

#include "base/error.h"
#include "engine/stop_strings.h"

namespace shardfit {

/// One request on its way: its tokens so far, and its text.
class Scheduler::Job {
 public:
  Job(Request request, int64_t context, const text::Tokenizer* tokenizer)
      : request_(std::move(request)),
        random_(request_.settings.seed ? *request_.settings.seed : std::random_device()()),
        stops_(request_.settings.stop) {
    const int64_t prompt = std::ssize(request_.prompt);
    end_ = prompt + std::min(request_.settings.max_new_tokens, context - prompt);
    tokens_.reserve(end_);
    tokens_ = request_.prompt;
    if (tokenizer != nullptr) decoder_.emplace(*tokenizer, text::SpecialTokens::without);
    if (prompt == end_) finish(FinishReason::length);
  }

  std::span<const TokenId> tokens() const { return tokens_; }
  bool done() const { return done_; }

  void advance(const Engine& engine, int64_t output, Sampler& sampler) {
    const GenerationSettings& settings = request_.settings;
    const TokenId token = sampler.pick(engine, output, settings.sampling, tokens_, random_);
    tokens_.push_back(token);
    if (engine.runner.model().spec.recomputes_cache_at(std::ssize(tokens_))) {
      engine.runner.sequences().truncate(sequence, 0);
    }
    if (std::ranges::count(settings.eos, token) > 0) return finish(FinishReason::stop);
    if (decoder_) release(stops_.push(decoder_->push(token)));
    if (stops_.stopped() || std::ssize(tokens_) == end_) finish(FinishReason::length);
  }

  SequenceId sequence = 0;

 private:
  void release(const std::string& text) {
    text_ += text;
    if (!text.empty() && request_.on_text) request_.on_text(text);
  }

  void finish(FinishReason unless_stopped) {
    if (decoder_) release(stops_.push(decoder_->finish()));
    release(stops_.finish());
    done_ = true;
    std::vector<TokenId> answer(tokens_.begin() + std::ssize(request_.prompt), tokens_.end());
    request_.on_done({std::move(text_), std::move(answer), std::move(request_.prompt),
                      stops_.stopped() ? FinishReason::stop : unless_stopped});
  }

  Request request_;
  std::vector<TokenId> tokens_;
  int64_t end_ = 0;
  std::mt19937_64 random_;
  std::optional<text::StreamDecoder> decoder_;
  StopStrings stops_;
  std::string text_;
  bool done_ = false;
};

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
      sampler_(engine.kernels, engine.runner.model().spec.vocabulary) {
  batch_.reserve(engine.runner.sizing().chunk_tokens);
  sampling_.reserve(engine.runner.sizing().batch);
}

Scheduler::~Scheduler() = default;

void Scheduler::admit(Request request) {
  auto job = std::make_unique<Job>(std::move(request), engine_.runner.sizing().context, tokenizer_);
  if (job->done()) return;
  job->sequence = claim_sequence(job->tokens());
  running_.push_back(std::move(job));
}

SequenceId Scheduler::claim_sequence(std::span<const TokenId> prompt) {
  Sequences& sequences = engine_.runner.sequences();
  // The last token is always fed, for its logits.
  const bool reuse = !engine_.runner.model().spec.depends_on_length(std::ssize(prompt));
  const std::span<const TokenId> reusable = prompt.first(reuse ? prompt.size() - 1 : 0);

  struct Match {
    SequenceId sequence = 0;
    int64_t length = -1;
  };
  Match best_free;
  Match best_busy;
  for (SequenceId id = 0; id < sequences.count(); ++id) {
    const bool busy =
        std::ranges::any_of(running_, [&](const auto& job) { return job->sequence == id; });
    Match& best = busy ? best_busy : best_free;
    const int64_t length = sequences.common_prefix(id, reusable);
    if (length > best.length) best = {id, length};
  }
  if (sequences.can_share() && best_busy.length / kPageTokens * kPageTokens > best_free.length) {
    sequences.share_prefix(best_busy.sequence, best_free.sequence, best_busy.length);
  } else {
    sequences.truncate(best_free.sequence, best_free.length);
  }
  return best_free.sequence;
}

void Scheduler::add_to_batch(Job& job) {
  const int64_t length = std::ssize(job.tokens());
  int64_t position = engine_.runner.sequences().length(job.sequence);
  for (; position < length && std::ssize(batch_) < engine_.runner.sizing().chunk_tokens;
       ++position) {
    batch_.push_back(
        {job.tokens()[position], job.sequence, position, length, position + 1 == length});
  }
  if (position == length) sampling_.push_back(&job);
}

// Jobs are served in the order of their arrival. The older are decoding, so they cost a token each,
// and the prompts of the newer fill the rest of the chunk.
void Scheduler::step() {
  if (idle()) return;
  batch_.clear();
  sampling_.clear();
  for (const auto& job : running_) add_to_batch(*job);
  engine_.runner.forward(batch_);
  for (int64_t output = 0; output < std::ssize(sampling_); ++output) {
    sampling_[output]->advance(engine_, output, sampler_);
  }
  std::erase_if(running_, [](const auto& job) { return job->done(); });
}

}  // namespace shardfit
