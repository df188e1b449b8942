#include "engine/scheduler.h"

#include <algorithm>

#include "base/error.h"
#include "engine/stop_strings.h"

namespace shardfit {

/// One request on its way: its tokens so far, and its text.
class Scheduler::Job {
 public:
  Job(Request request, Supervisor& supervisor, const text::Tokenizer* tokenizer)
      : request_(std::move(request)),
        supervisor_(supervisor),
        prefill_(std::ssize(request_.prompt)),
        random_(request_.settings.seed ? *request_.settings.seed : std::random_device()()),
        uniform_(draw_uniform(random_)),
        stops_(request_.settings.stop) {
    const int64_t prompt = std::ssize(request_.prompt);
    end_ = prompt + std::min(request_.settings.max_new_tokens, supervisor.plan().context - prompt);
    tokens_.reserve(end_);
    tokens_ = request_.prompt;
    if (tokenizer != nullptr) decoder_.emplace(*tokenizer, text::SpecialTokens::without);
    if (prompt == end_) finish(FinishReason::length);
  }

  std::span<const TokenId> tokens() const { return tokens_; }
  bool done() const { return done_; }

  /// As it was when the token was first fed, so that a cache comes out the same a second time.
  int64_t known_length(int64_t position) const { return std::max(prefill_, position + 1); }

  /// Changes nothing that a second pick would see.
  void pick(const Engine& engine, int64_t output, Sampler& sampler) {
    picked_ = sampler.pick(engine, output, request_.settings.sampling, tokens_, uniform_);
  }

  void advance() {
    const GenerationSettings& settings = request_.settings;
    const TokenId token = picked_;
    tokens_.push_back(token);
    uniform_ = draw_uniform(random_);
    Runner& runner = supervisor_.runner();
    if (runner.model().spec.recomputes_cache_at(std::ssize(tokens_))) {
      runner.sequences().truncate(sequence, 0);
      prefill_ = std::ssize(tokens_);
    }
    if (std::ranges::count(settings.eos, token) > 0) return finish(FinishReason::stop);
    if (decoder_) release(stops_.push(decoder_->push(token)));
    if (stops_.stopped() || std::ssize(tokens_) == end_) finish(FinishReason::length);
  }

  static constexpr SequenceId kNoSequence = -1;
  SequenceId sequence = kNoSequence;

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
                      stops_.stopped() ? FinishReason::stop : unless_stopped,
                      supervisor_.recoveries()});
  }

  Request request_;
  Supervisor& supervisor_;
  std::vector<TokenId> tokens_;
  int64_t prefill_;  // The tokens that are fed as one prompt.
  int64_t end_ = 0;
  std::mt19937_64 random_;
  double uniform_;  // For the next token.
  TokenId picked_ = 0;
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
      sampler_(engine.kernels(), engine.runner().model().spec.vocabulary) {
  batch_.reserve(engine.runner().sizing().chunk_tokens);
  sampling_.reserve(engine.runner().sizing().batch);
}

Scheduler::~Scheduler() = default;

void Scheduler::admit(Request request) {
  auto job = std::make_unique<Job>(std::move(request), engine_.supervisor, tokenizer_);
  if (!job->done()) running_.push_back(std::move(job));
}

SequenceId Scheduler::claim_sequence(std::span<const TokenId> prompt) {
  Sequences& sequences = engine_.runner().sequences();
  // The last token is always fed, for its logits.
  const bool reuse = !engine_.runner().model().spec.depends_on_length(std::ssize(prompt));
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
  int64_t position = engine_.runner().sequences().length(job.sequence);
  for (; position < length && std::ssize(batch_) < engine_.runner().sizing().chunk_tokens;
       ++position) {
    batch_.push_back({job.tokens()[position], job.sequence, position, job.known_length(position),
                      position + 1 == length});
  }
  if (position == length) sampling_.push_back(&job);
}

// Jobs are served in the order of their arrival. The older are decoding, so they cost a token each,
// and the prompts of the newer fill the rest of the chunk.
void Scheduler::pick_tokens() {
  // A recovery may have left fewer sequences than jobs.
  const auto served =
      std::span(running_).first(std::min<size_t>(running_.size(), engine_.runner().sizing().batch));
  for (const auto& job : served) {
    if (job->sequence == Job::kNoSequence) job->sequence = claim_sequence(job->tokens());
  }
  batch_.clear();
  sampling_.clear();
  for (const auto& job : served) add_to_batch(*job);
  engine_.runner().forward(batch_);
  for (int64_t output = 0; output < std::ssize(sampling_); ++output) {
    sampling_[output]->pick(engine_, output, sampler_);
  }
}

void Scheduler::step() {
  if (idle()) return;
  if (!engine_.supervisor.attempt([&] { pick_tokens(); })) {
    for (const auto& job : running_) job->sequence = Job::kNoSequence;
    return;
  }
  engine_.supervisor.release(std::ssize(sampling_));
  for (Job* job : sampling_) job->advance();
  std::erase_if(running_, [](const auto& job) { return job->done(); });
}

}  // namespace shardfit
