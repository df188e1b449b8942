#include "plan/search/generation.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "model/passes/substitute.h"
#include "plan/search/bisect.h"

namespace shardfit {
namespace {

// The KV pool may slow prefill down to chunks of this size.
constexpr int64_t kLeastChunkBesidePool = 64;
// A batch makes each read of an offloaded weight serve several tokens, so it keeps this much room.
constexpr int64_t kOffloadedPoolTokens = 4096;
constexpr int64_t kLeastPoolBesideSubstitutes = 1024;

bool has_elastic_pool(const PlanRequest& request) {
  return request.generates && !request.workload.context && !request.options.kv_tokens;
}

int64_t max_drafts(const PlacementOptions& options) {
  return check_in_range("--draft-tokens", options.draft_tokens.value_or(kMaxDraftTokens), 1,
                        kMaxDraftTokens);
}

bool can_substitute(const Graph& model) {
  return std::ranges::any_of(model.units, [&](const PlacementUnit& unit) {
    return &unit != &model.units.back() && !unit.is_embedding() &&
           std::ranges::any_of(parameters_of(unit.nodes), [&](ParameterId id) {
             return substitute_matrix(model.parameters[id]) != model.parameters[id].matrix;
           });
  });
}

void apply_speculation(const PlacementOptions& options, PlacementProblem& problem) {
  const int64_t drafts = max_drafts(options);
  if (!options.draft_model.empty() && options.speculate != Speculate::automatic)
    fail("--draft-model is a drafter of its own, so it cannot go with --speculate");
  if (options.speculate == Speculate::off ||
      (options.speculate == Speculate::automatic && options.draft_model.empty()))
    return;
  if (options.activations == Activations::checkpoint) {
    fail(
        "speculative decoding cannot go with --activations checkpoint, which is the default of "
        "eval; its scales may depend on all tokens of a call");
  }
  problem.config.max_draft_tokens = drafts;
  if (options.speculate != Speculate::substitute) return;
  if (!can_substitute(*problem.model)) {
    fail(
        "--speculate substitute makes 4-bit copies, but the checkpoint is quantized already, or "
        "--quantize leaves no more than 4 bits; use --speculate ngram or --draft-model");
  }
  problem.config.substitutes = Substitutes::offloaded;
}

class FeatureChooser {
 public:
  FeatureChooser(const PlanRequest& request, PlacementProblem problem, Solution base)
      : request_(request), problem_(std::move(problem)), best_(std::move(base)) {}

  Solution run() {
    const PlacementOptions& options = request_.options;
    const Workload& workload = request_.workload;
    const auto has_ring = [&](const LayerState& state) {
      return ring_pages(state, problem_.config) > 0;
    };
    if (workload.has_conversations && std::ranges::any_of(problem_.model->states, has_ring))
      add_if_free([](RuntimeConfig& config) { config.prompt_snapshots = true; });

    const double plain_rate = best_.plan.report.predicted_tokens_per_second;
    const bool chooses = options.speculate == Speculate::automatic && options.draft_model.empty();
    if (chooses && workload.new_tokens > 0 && !workload.for_transformers &&
        options.activations != Activations::checkpoint && !problem_.model->is_generic) {
      if (!add_substitutes())
        add_if_free([&](RuntimeConfig& config) { config.max_draft_tokens = max_drafts(options); });
    }
    Plan& report = best_.plan.report;
    report.predicted_tokens_per_second = chooses ? plain_rate : 1 / best_.timing.drafted_token;
    if (report.max_draft_tokens > 0) report.speculation = describe_speculation();
    return std::move(best_);
  }

 private:
  template <typename Change>
  void add_if_free(const Change& change) {
    PlacementProblem changed = problem_;
    change(changed.config);
    std::optional<Solution> found = place(request_, changed);
    if (!found || found->timing.request > 1.01 * best_.timing.request ||
        found->plan.report.offloaded_bytes > 1.01 * static_cast<double>(offloaded_bytes()))
      return;
    problem_ = std::move(changed);
    best_ = std::move(*found);
  }

  uint64_t offloaded_bytes() const { return best_.plan.report.offloaded_bytes; }

  // A `--hardware` file that gives the disk's speed may describe another machine.
  bool is_in_page_cache() const {
    return !problem_.hardware->has_disk_speed() &&
           best_.plan.report.predicted_peak_rss_bytes + offloaded_bytes() <=
               problem_.free_host_bytes;
  }

  double seconds_of(const Timing& timing) const {
    return timing.load + timing.step +
           static_cast<double>(request_.workload.new_tokens) * timing.drafted_token;
  }

  bool add_substitutes() {
    const Placement& placement = best_.plan.placement;
    const bool waits_for_weights = (offloaded_bytes() > 0 && !is_in_page_cache()) ||
                                   (placement.uses_gpu() && placement.offloads());
    if (!waits_for_weights || !can_substitute(*problem_.model)) return false;
    PlacementProblem changed = problem_;
    RuntimeConfig& config = changed.config;
    config.max_draft_tokens = max_drafts(request_.options);
    config.substitutes = Substitutes::offloaded;
    std::optional<Solution> found = place(request_, changed);
    while (!found && has_elastic_pool(request_)) {
      const int64_t tokens = config.pages() * kPageTokens / 2;
      if (tokens < std::max(kLeastPoolBesideSubstitutes, request_.workload.least_context) ||
          (request_.options.context && tokens < config.context))
        break;
      config.kv_tokens = tokens;
      config.context = std::min(config.context, tokens);
      found = place(request_, changed);
    }
    if (!found) return false;
    if (!speculation_pays(seconds_of(best_.timing), seconds_of(found->timing))) return false;
    if (config.context < problem_.config.context) {
      found->plan.report.notes.push_back(fmt::format(
          "the context is lowered from {} to {} tokens to make room for speculative decoding; "
          "--context sets it",
          problem_.config.context, config.context));
    }
    best_ = std::move(*found);
    return true;
  }

  SpeculationPlan describe_speculation() const {
    const Timing timing =
        offloaded_bytes() > 0 && is_in_page_cache()
            ? timing_of(best_.plan, problem_.hardware->with_page_cache(problem_.config.threads))
            : best_.timing;
    const bool has_substitutes = best_.plan.report.substitutes != Substitutes::none;
    // The cost model leaves out attention and sampling.
    constexpr double kUnmodeledCost = 0.02;
    const auto rounded = [](double cost) { return std::ceil(1000 * cost) / 1000; };
    return {.method = has_substitutes ? DraftMethod::substitute : DraftMethod::ngram,
            .draft_cost = has_substitutes ? rounded(timing.draft_step / timing.step) : 0,
            .verify_cost = rounded(kUnmodeledCost + timing.extra_token / timing.step)};
  }

  const PlanRequest& request_;
  PlacementProblem problem_;
  Solution best_;
};

}  // namespace

// The gain must exceed the cost model's error, and be a time that a user would notice.
bool speculation_pays(double seconds_without, double seconds_with) {
  constexpr double kMinDraftSpeedup = 1.2;
  constexpr double kMinSavedSeconds = 2;
  return seconds_with * kMinDraftSpeedup <= seconds_without &&
         seconds_without - seconds_with >= kMinSavedSeconds;
}

void apply_generation_options(const PlanRequest& request, PlacementProblem& problem,
                              std::vector<std::string>& notes) {
  if (!request.generates) return;
  RuntimeConfig& config = problem.config;
  if (has_elastic_pool(request)) config.kv_tokens = 1;
  if (const std::optional<int64_t> given = request.options.kv_tokens) {
    config.kv_tokens = check_in_range("--kv-tokens", *given, 1, kMaxKvTokens);
    if (*given < config.context) {
      notes.push_back(fmt::format("the context is lowered from {} to {} tokens by --kv-tokens",
                                  std::exchange(config.context, *given), *given));
    }
  }
  apply_speculation(request.options, problem);
}

void grow_kv_pool(const PlanRequest& request, PlacementProblem& problem) {
  RuntimeConfig& config = problem.config;
  if (!has_elastic_pool(request) || config.batch == 1) return;
  const auto fits = [&](PlacementProblem changed, int64_t pages) {
    changed.config.kv_tokens = pages * kPageTokens;
    return has_placement(changed);
  };
  PlacementProblem resident = without_offload(problem);
  const int64_t least = config.pages_per_sequence();
  int64_t pages = least;
  if (fits(resident, least)) {
    resident.min_chunk_tokens = std::max(resident.min_chunk_tokens, kLeastChunkBesidePool);
    const auto is_resident = [&](int64_t count) { return fits(resident, count); };
    pages = is_resident(config.max_pages()) ? config.max_pages()
                                            : bisect(config.max_pages(), least, is_resident);
  } else if (const int64_t wanted = kOffloadedPoolTokens / kPageTokens; fits(problem, wanted)) {
    pages = wanted;
  }
  config.kv_tokens = pages * kPageTokens;
}

Solution add_optional_features(const PlanRequest& request, const PlacementProblem& problem,
                               Solution base) {
  if (!request.generates) return base;
  return FeatureChooser(request, problem, std::move(base)).run();
}

}  // namespace shardfit
