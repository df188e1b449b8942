#include "engine/drafter.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace shardfit {
namespace {

/// Returns how many of the ascending thresholds `value` reaches.
template <typename Number>
int confidence_of(Number value, const std::array<Number, Proposal::kLevels - 1>& thresholds) {
  return static_cast<int>(std::ranges::upper_bound(thresholds, value) - thresholds.begin());
}

/// Finds the longest earlier occurrence of the latest tokens, and proposes what followed it.
class NgramDrafter final : public Drafter {
 public:
  void draft(std::span<RunningRequest* const> requests, Sampler& /*sampler*/) override {
    for (RunningRequest* request : requests) {
      if (!request->wants_draft()) continue;
      for (Range match = longest_match(request->tokens()); !match.empty() && request->wants_draft();
           ++match.end) {
        request->offer_draft({request->with_drafts()[match.end],
                              confidence_of<int64_t>(match.size(), {2, 3, 4, 5, 6, 8, 12})});
      }
    }
  }

 private:
  // Of equally long matches, the latest wins.
  static Range longest_match(std::span<const TokenId> tokens) {
    constexpr int64_t kLongEnough = 32;
    const int64_t last = std::ssize(tokens) - 1;
    Range best;
    for (int64_t end = last; end > best.size() && best.size() < kLongEnough; --end) {
      int64_t length = 0;
      while (length < std::min(end, kLongEnough) &&
             tokens[end - 1 - length] == tokens[last - length])
        ++length;
      if (length > best.size()) best = {end - length, end};
    }
    return best;
  }
};

/// Drafts by running a model, one token of every request at a time.
class ModelDrafter : public Drafter {
 protected:
  ModelDrafter(const Engine& engine, WeightSet weights)
      : engine_(engine), weights_(weights), scores_(engine.runner().model().config.vocabulary) {
    batch_.reserve(engine.runner().runtime_config().chunk_tokens);
    readers_.reserve(engine.runner().runtime_config().batch);
  }

  const Engine& engine() const { return engine_; }

  /// Offers one token to each request that wants one. Returns false if none does.
  bool draft_one(Runner& runner, std::span<RunningRequest* const> requests, Sampler& sampler) {
    bool has_drafted = false;
    for (RunningRequest* request : requests) {
      if (!request->wants_draft()) continue;
      has_drafted = true;
      feed_latest(runner, *request, sampler);
    }
    flush(runner, sampler);
    return has_drafted;
  }

  /// Feeds the tokens that the drafter's KV cache lacks, and asks for the logits of the last.
  virtual void feed_latest(Runner& runner, RunningRequest& request, Sampler& sampler) {
    const std::span<const TokenId> tokens = request.with_drafts();
    for (int64_t at = runner.kv_pool().length(request.slot); at < std::ssize(tokens); ++at) {
      // Vocabularies may be padded to different sizes. A draft model ignores RoPE scalings that
      // depend on the length, because they would keep it from reusing its KV cache.
      feed(runner, request, sampler,
           {tokens[at] < runner.model().config.vocabulary ? tokens[at] : 0, request.slot, at,
            weights_ == WeightSet::substitute ? request.known_length(at) : 1,
            at + 1 == std::ssize(tokens)});
    }
  }

  /// Adds a token to the next forward call. If it wants logits, they propose the request's draft.
  void feed(Runner& runner, RunningRequest& request, Sampler& sampler, const BatchToken& token) {
    if (std::ssize(batch_) == runner.runtime_config().chunk_tokens) flush(runner, sampler);
    batch_.push_back(token);
    if (token.wants_logits) readers_.push_back(&request);
  }

  void flush(Runner& runner, Sampler& sampler) {
    if (batch_.empty()) return;
    runner.forward_with(weights_, batch_);
    for (int64_t output = 0; output < std::ssize(readers_); ++output) {
      on_output(runner, *readers_[output], output);
      propose(*readers_[output], runner.logits(output), sampler);
    }
    discard_batch();
  }
  /// A fault may leave tokens that were fed but not run.
  void discard_batch() {
    batch_.clear();
    readers_.clear();
  }
  virtual void on_output(Runner& /*runner*/, const RunningRequest& /*request*/,
                         int64_t /*output*/) {}

 private:
  void propose(RunningRequest& request, std::span<float> logits, Sampler& sampler) {
    logits = logits.first(std::min(logits.size(), scores_.size()));
    const cpu::ArgMax arg_max = engine_.kernels().argmax(logits);
    if (!arg_max.all_finite) return request.stop_drafting();
    std::fill(std::ranges::copy(logits, scores_.begin()).out, scores_.end(), -HUGE_VALF);
    const TokenId token = request.sample_draft(scores_, sampler);
    if (token >= std::ssize(logits)) return request.stop_drafting();
    const float logprob =
        sampler.score({logits, static_cast<TokenId>(arg_max.index)}, token, 0).logprob;
    request.offer_draft(
        {token, confidence_of<double>(std::exp(logprob), {0.05, 0.1, 0.2, 0.3, 0.45, 0.6, 0.85})});
  }

  Engine engine_;
  WeightSet weights_;
  std::vector<float> scores_;
  std::vector<BatchToken> batch_;
  std::vector<RunningRequest*> readers_;  // The requests whose logits `batch_` computes.
};

/// Runs the model itself with its substitute weights, on its own KV cache.
class SubstituteDrafter final : public ModelDrafter {
 public:
  explicit SubstituteDrafter(const Engine& engine) : ModelDrafter(engine, WeightSet::substitute) {
    lengths_.reserve(engine.runner().runtime_config().batch);
  }

  void draft(std::span<RunningRequest* const> requests, Sampler& sampler) override {
    Runner& runner = engine().runner();
    KvPool& kv_pool = runner.kv_pool();
    discard_batch();
    lengths_.clear();
    for (const RunningRequest* request : requests) {
      lengths_.push_back(kv_pool.length(request->slot));
      if (request->wants_draft()) kv_pool.save(request->slot, Snapshot::draft);
    }
    while (draft_one(runner, requests, sampler)) continue;
    for (size_t i = 0; i < requests.size(); ++i) {
      const SlotId slot = requests[i]->slot;
      if (kv_pool.length(slot) > lengths_[i]) kv_pool.rollback(slot, lengths_[i]);
    }
  }

 private:
  std::vector<int64_t> lengths_;
};

/// Runs a second graph with a KV cache of its own. A request has the same slot in both caches.
class SeparateDrafter : public ModelDrafter {
 public:
  explicit SeparateDrafter(const Engine& engine) : ModelDrafter(engine, WeightSet::exact) {}

  void draft(std::span<RunningRequest* const> requests, Sampler& sampler) final {
    Supervisor& supervisor = *engine().draft_model;
    discard_batch();
    const bool succeeded = supervisor.attempt([&] {
      catch_up(supervisor.runner(), requests, sampler);
      while (draft_one(supervisor.runner(), requests, sampler)) continue;
    });
    if (succeeded) supervisor.commit_tokens(1);
  }

 protected:
  /// Runs the tokens that are final, and offers the first drafts.
  virtual void catch_up(Runner& runner, std::span<RunningRequest* const> requests,
                        Sampler& sampler) = 0;

  /// Gives the slot pages for `length` tokens. It may empty the slots that no request holds.
  static bool reserve(Runner& runner, SlotId slot, int64_t length,
                      std::span<RunningRequest* const> requests) {
    KvPool& kv_pool = runner.kv_pool();
    if (length > runner.runtime_config().context) return false;
    for (SlotId id = 0; !kv_pool.reserve(slot, length); ++id) {
      if (id == kv_pool.count()) return false;
      if (std::ranges::count(requests, id, &RunningRequest::slot) == 0) kv_pool.free(id);
    }
    return true;
  }
};

/// Runs a smaller model.
class DraftModelDrafter final : public SeparateDrafter {
 public:
  using SeparateDrafter::SeparateDrafter;

 private:
  void catch_up(Runner& runner, std::span<RunningRequest* const> requests,
                Sampler& sampler) override {
    KvPool& kv_pool = runner.kv_pool();
    for (RunningRequest* request : requests) {
      if (request->slot >= kv_pool.count()) request->stop_drafting();
      if (!request->wants_draft()) continue;
      const std::span<const TokenId> earlier =
          request->tokens().first(request->tokens().size() - 1);
      kv_pool.rollback(request->slot, kv_pool.common_prefix(request->slot, earlier));
      if (!reserve(runner, request->slot, std::ssize(earlier) + request->draft_limit(), requests))
        request->stop_drafting();
    }
    draft_one(runner, requests, sampler);
    for (const RunningRequest* request : requests) {
      if (request->wants_draft()) kv_pool.save(request->slot, Snapshot::draft);
    }
  }
};

/// Runs the checkpoint's MTP head. Each entry of its KV cache joins the model's hidden state at one
/// position with the token at the next. A later draft uses the head's own hidden state instead.
///
/// The head skips the positions that came from the prefix cache, and the steps without drafts. That
/// needs no repair, because RoPE makes only the distances between entries matter.
class MtpDrafter final : public SeparateDrafter {
 public:
  explicit MtpDrafter(const Engine& engine)
      : SeparateDrafter(engine),
        width_(engine.runner().model().config.hidden),
        model_states_(engine.runner().runtime_config().chunk_tokens * width_),
        own_states_(engine.draft_model->runner().runtime_config().batch * width_) {}

  bool reads_hidden_states() const override { return true; }

  void observe(RunningRequest& request, Range positions, int64_t first_output) override {
    const Range outputs{first_output, first_output + positions.size()};
    // A recovery may raise the chunk size.
    model_states_.resize(std::max(std::ssize(model_states_), outputs.end * width_));
    engine().runner().read_hidden_states(outputs, rows(model_states_, outputs));
    request.mtp.unread = positions;
    request.mtp.first_row = first_output;
  }

 private:
  std::span<float> rows(std::vector<float>& states, Range range) const {
    return std::span(states).subspan(range.begin * width_, range.size() * width_);
  }
  std::span<float> own_state(const RunningRequest& request) {
    return rows(own_states_, {request.slot, request.slot + 1});
  }

  void catch_up(Runner& runner, std::span<RunningRequest* const> requests,
                Sampler& sampler) override {
    for (RunningRequest* request : requests) {
      if (!feed_model_states(runner, *request, requests, sampler)) request->stop_drafting();
    }
    flush(runner, sampler);
  }

  /// Returns whether the head has reached the request's latest token.
  bool feed_model_states(Runner& runner, RunningRequest& request,
                         std::span<RunningRequest* const> requests, Sampler& sampler) {
    KvPool& kv_pool = runner.kv_pool();
    MtpProgress& progress = request.mtp;
    const std::span<const TokenId> next = request.tokens().subspan(1);
    const Range unread = std::exchange(progress.unread, {});
    const Range positions = unread.intersect({progress.end, std::ssize(next)});
    if (positions.empty() || request.slot >= kv_pool.count() ||
        (request.is_decoding() && !request.wants_draft()))
      return false;
    kv_pool.rollback(request.slot,
                     progress.end > 0
                         ? progress.entries
                         : kv_pool.common_prefix(request.slot, next.first(positions.begin)));
    int64_t entry = kv_pool.length(request.slot);
    if (!reserve(runner, request.slot, entry + positions.size() + request.draft_limit(), requests))
      return false;
    for (int64_t at = positions.begin; at < positions.end; ++at) {
      const int64_t row = progress.first_row + at - unread.begin;
      feed(runner, request, sampler,
           {next[at], request.slot, entry++, 1, at + 1 == std::ssize(next) && request.wants_draft(),
            rows(model_states_, {row, row + 1})});
    }
    progress.end = positions.end;
    progress.entries = entry;
    return positions.end == std::ssize(next);
  }

  void feed_latest(Runner& runner, RunningRequest& request, Sampler& sampler) override {
    feed(runner, request, sampler,
         {request.with_drafts().back(), request.slot, runner.kv_pool().length(request.slot), 1,
          true, own_state(request)});
  }

  void on_output(Runner& runner, const RunningRequest& request, int64_t output) override {
    runner.read_hidden_states({output, output + 1}, own_state(request));
  }

  int64_t width_;
  std::vector<float> model_states_;  // One row for each output of the model's last forward call.
  std::vector<float> own_states_;    // One row for each slot.
};

}  // namespace

std::unique_ptr<Drafter> make_drafter(const Engine& engine) {
  const std::optional<SpeculationPlan>& speculation = engine.supervisor.plan().speculation;
  if (!speculation) return nullptr;
  switch (speculation->method) {
    case DraftMethod::ngram:
      return std::make_unique<NgramDrafter>();
    case DraftMethod::substitute:
      return std::make_unique<SubstituteDrafter>(engine);
    case DraftMethod::draft_model:
      return std::make_unique<DraftModelDrafter>(engine);
    case DraftMethod::mtp:
      return std::make_unique<MtpDrafter>(engine);
  }
  return nullptr;
}

}  // namespace shardfit
