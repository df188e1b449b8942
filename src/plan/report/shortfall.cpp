#include "plan/report/shortfall.h"

#include <array>
#include <utility>

#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"
#include "model/passes/quantize.h"
#include "plan/parallel/parallel_search.h"
#include "plan/search/bisect.h"
#include "shardfit/size.h"

namespace shardfit {
namespace {

// A budget of zero excludes its device. It stays zero unless `even_from_zero` is set.
PlacementProblem with_more_memory(PlacementProblem problem, uint64_t extra, bool even_from_zero) {
  for (DeviceBudget& device : problem.devices) {
    if (device.bytes > 0 || even_from_zero) device.bytes += extra;
  }
  return problem;
}

std::string size_flag(uint64_t bytes) {
  return bytes > 0 && bytes % kMiB == 0 ? fmt::format("{}MiB", bytes / kMiB)
                                        : std::to_string(bytes);
}

// One entry of --max-memory may cover several ranks. Threads divide that budget, while each process
// gets all of it.
template <typename Needed>
std::optional<Suggestion> suggest_budgets(PlacementProblem problem, const Needed& needed_on) {
  const auto named = [&](size_t i) {
    return problem.parallel != nullptr ? problem.parallel->rank_resources[i].flag_name
                                       : problem.devices[i].name;
  };
  std::map<DeviceName, uint64_t> each;
  for (size_t i = 0; i < problem.devices.size(); ++i) {
    const uint64_t budget = problem.devices[i].bytes;
    const uint64_t needed = needed_on(i);
    const uint64_t rounded = needed > 16 * kMiB ? round_up(needed, kMiB) : needed;
    each[named(i)] = std::max(each[named(i)], needed > budget ? rounded : budget);
  }
  const bool adds_up =
      problem.parallel == nullptr || problem.parallel->rank_resources.front().host.empty();
  std::map<DeviceName, uint64_t> flagged;
  uint64_t added = 0;
  for (size_t i = 0; i < problem.devices.size(); ++i) {
    const uint64_t bytes = each[named(i)];
    added += bytes - std::exchange(problem.devices[i].bytes, bytes);
    flagged[named(i)] = bytes + (adds_up ? flagged[named(i)] : 0);
  }
  if (!has_placement(problem)) return std::nullopt;
  std::vector<std::string> budgets;
  budgets.reserve(flagged.size());
  for (const auto& [name, bytes] : flagged) budgets.push_back(name.text() + "=" + size_flag(bytes));
  return Suggestion{{kGivenBudget, join(budgets, ",")},
                    fmt::format("{} more memory, if the devices have it", format_size(added))};
}

// Suggests the mildest quantization that fits. An empty scheme keeps the user's --quantize-head.
std::optional<Suggestion> suggest_quantizing(PlacementProblem problem,
                                             const PlacementOptions& options) {
  constexpr std::array<std::array<const char*, 2>, 5> kSchemePairs = {
      {{"W8A16", ""}, {"W8A16", "W8A16"}, {"W4A16", ""}, {"W4A16", "W8A16"}, {"W4A16", "W4A16"}}};
  const Graph& original = *problem.model;
  if (original.is_full_finetune()) return std::nullopt;
  for (const auto& [blocks, head] : kSchemePairs) {
    Graph model = original;
    try {
      const LoadSchemes schemes(blocks, *head == 0 ? options.quantize_head : head,
                                options.group_size);
      quantize_on_load(model, schemes, {});
    } catch (const InputError&) {
      // The model is already quantized, or the user's group size does not suit.
      continue;
    }
    problem.model = &model;
    if (!has_placement(problem)) continue;
    Suggestion suggestion{{"--quantize", blocks}, "smaller weights, at some cost in quality"};
    if (*head != 0) suggestion.flags.insert(suggestion.flags.end(), {"--quantize-head", head});
    return suggestion;
  }
  return std::nullopt;
}

PlacementProblem with_just_enough_memory(const PlacementProblem& problem) {
  constexpr uint64_t kPlenty = 4 * limits::kMemoryBytes;
  const bool from_zero = !has_placement(with_more_memory(problem, kPlenty, false));
  const auto fits = [&](uint64_t extra) {
    return has_placement(with_more_memory(problem, extra, from_zero));
  };
  uint64_t too_little = 0;
  uint64_t enough = kMiB;
  while (enough < kPlenty && !fits(enough)) too_little = std::exchange(enough, 4 * enough);
  return with_more_memory(problem, bisect(too_little, enough, fits), from_zero);
}

}  // namespace

ParallelPlacement nearest_parallel_placement(const PlacementProblem& problem) {
  std::optional<ParallelPlacement> nearest = search_parallel(with_just_enough_memory(problem));
  if (!nearest) fail<Error>("no budgets would hold the model's shards");
  for (size_t rank = 0; rank < nearest->ranks.size(); ++rank) {
    nearest->ranks[rank].placement.devices = {problem.devices[rank]};
    nearest->ranks[rank].placement.expert_caches.clear();
  }
  return std::move(*nearest);
}

Placement nearest_placement(const PlacementProblem& problem) {
  std::optional<Placement> nearest = search(with_just_enough_memory(problem));
  if (!nearest) fail("the device map offloads weights, which --no-offload forbids");
  nearest->devices = problem.devices;
  nearest->expert_caches.clear();
  return std::move(*nearest);
}

std::vector<Suggestion> suggest(const PlacementProblem& problem, const PlacementOptions& options,
                                const Plan& nearest, int64_t min_context) {
  std::vector<Suggestion> suggestions;
  const auto offer = [&](Suggestion suggestion, const auto& change) {
    PlacementProblem changed = problem;
    change(changed);
    const bool fits = has_placement(changed);
    if (fits) suggestions.push_back(std::move(suggestion));
    return fits;
  };

  if (const auto context = longest_context(problem, min_context)) {
    suggestions.push_back(
        {{problem.config.training ? "--max-seq-length" : "--context", std::to_string(*context)},
         "the longest context that fits"});
  }
  for (int64_t batch = problem.config.batch - 1; batch > 0; batch -= ceil_div(batch, 8)) {
    const bool fits = offer({{"--batch", std::to_string(batch)}, "fewer sequences at once"},
                            [&](PlacementProblem& changed) { changed.config.batch = batch; });
    if (fits) break;
  }
  if (options.kv_tokens > problem.config.context) {
    offer({{"--kv-tokens", std::to_string(problem.config.context)}, "a KV pool of one context"},
          [](PlacementProblem& changed) { changed.config.kv_tokens = changed.config.context; });
  }
  for (const KvEncoding kv : {KvEncoding::bf16, KvEncoding::int8}) {
    const Suggestion smaller{{"--kv-cache", kv == KvEncoding::bf16 ? "16" : "8"},
                             "a smaller cache"};
    if (kv > problem.config.kv && !problem.config.training &&
        offer(smaller, [&](PlacementProblem& changed) { changed.config.kv = kv; })) {
      break;
    }
  }
  if (problem.strategy != Strategy::automatic) {
    offer({{"--device-map", "auto"}, "let the planner place the blocks"},
          [](PlacementProblem& changed) { changed.strategy = Strategy::automatic; });
  }
  if (!problem.offload) {
    offer({{"--offload"}, "keep the rest in slower memory or on disk"},
          [](PlacementProblem& changed) { changed.offload = true; });
  }
  if (auto smaller = suggest_quantizing(problem, options))
    suggestions.push_back(std::move(*smaller));
  auto budgets =
      suggest_budgets(problem, [&](size_t i) { return nearest.devices[i].total_bytes(); });
  // The new budgets have changed the ranks' shares.
  if (!budgets && problem.parallel != nullptr) {
    const PlacementProblem enough = with_just_enough_memory(problem);
    budgets = suggest_budgets(problem, [&](size_t i) { return enough.devices[i].bytes; });
  }
  if (budgets) suggestions.push_back(std::move(*budgets));
  return suggestions;
}

}  // namespace shardfit
