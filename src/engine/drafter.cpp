#include "engine/drafter.h"

#include <algorithm>
#include <cmath>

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
    batch_.clear();
    readers_.clear();
    bool has_drafted = false;
    for (RunningRequest* request : requests) {
      if (!request->wants_draft()) continue;
      has_drafted = true;
      const std::span<const TokenId> tokens = request->with_drafts();
      for (int64_t at = runner.kv_pool().length(request->slot); at < std::ssize(tokens); ++at) {
        if (std::ssize(batch_) == runner.runtime_config().chunk_tokens) flush(runner, sampler);
        // Vocabularies may be padded to different sizes. A draft model ignores RoPE scalings that
        // depend on the length, because they would keep it from reusing its KV cache.
        batch_.push_back({tokens[at] < runner.model().config.vocabulary ? tokens[at] : 0,
                          request->slot, at,
                          weights_ == WeightSet::substitute ? request->known_length(at) : 1,
                          at + 1 == std::ssize(tokens)});
      }
      readers_.push_back(request);
    }
    if (has_drafted) flush(runner, sampler);
    return has_drafted;
  }

 private:
  void flush(Runner& runner, Sampler& sampler) {
    runner.forward_with(weights_, batch_);
    for (int64_t output = 0; output < std::ssize(readers_); ++output)
      propose(*readers_[output], runner.logits(output), sampler);
    batch_.clear();
    readers_.clear();
  }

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
    lengths_.clear();
    for (const RunningRequest* request : requests) {
      lengths_.push_back(kv_pool.length(request->slot));
      if (request->wants_draft()) kv_pool.save(request->slot, Snapshot::draft);
    }
    while (draft_one(runner, requests, sampler)) continue;
    for (size_t i = 0; i < requests.size(); ++i) kv_pool.rollback(requests[i]->slot, lengths_[i]);
  }

 private:
  std::vector<int64_t> lengths_;
};

/// Runs a second, smaller model. A request has the same slot in the KV caches of both models.
class DraftModelDrafter final : public ModelDrafter {
 public:
  explicit DraftModelDrafter(const Engine& engine) : ModelDrafter(engine, WeightSet::exact) {}

  void draft(std::span<RunningRequest* const> requests, Sampler& sampler) override {
    Supervisor& supervisor = *engine().draft_model;
    const bool succeeded = supervisor.attempt([&] {
      Runner& runner = supervisor.runner();
      for (RunningRequest* request : requests) {
        if (request->wants_draft() && !claim_slot(runner, *request, requests))
          request->stop_drafting();
      }
      draft_one(runner, requests, sampler);  // This feeds only tokens that are final.
      for (const RunningRequest* request : requests) {
        if (request->wants_draft()) runner.kv_pool().save(request->slot, Snapshot::draft);
      }
      while (draft_one(runner, requests, sampler)) continue;
    });
    if (succeeded) supervisor.commit_tokens(1);
  }

 private:
  static bool claim_slot(Runner& runner, const RunningRequest& request,
                         std::span<RunningRequest* const> others) {
    KvPool& kv_pool = runner.kv_pool();
    const std::span<const TokenId> tokens = request.tokens();
    const int64_t length = std::ssize(tokens) + request.draft_limit() - 1;
    if (request.slot >= kv_pool.count() || length > runner.runtime_config().context) return false;
    kv_pool.rollback(request.slot,
                     kv_pool.common_prefix(request.slot, tokens.first(tokens.size() - 1)));
    for (SlotId id = 0; !kv_pool.reserve(request.slot, length); ++id) {
      if (id == kv_pool.count()) return false;
      if (std::ranges::count(others, id, &RunningRequest::slot) == 0) kv_pool.free(id);
    }
    return true;
  }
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
  }
  return nullptr;
}

}  // namespace shardfit
