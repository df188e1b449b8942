#include "plan/parallel/parallel_search.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"

namespace shardfit {
namespace {

// Budgets within this ratio get even shares. Even shares are the fastest, and two identical GPUs
// never have exactly the same free memory.
constexpr double kSimilarBudgetRatio = 1.1;
constexpr int kCorrections = 4;

void normalize(std::vector<double>& shares) {
  constexpr double kShareFloor = 1e-6;
  const double sum = std::accumulate(shares.begin(), shares.end(), 0.0);
  for (double& share : shares) share = std::max(share / sum, kShareFloor);
}

std::vector<double> initial_shares(const std::vector<DeviceBudget>& devices) {
  std::vector<double> shares;
  shares.reserve(devices.size());
  for (const DeviceBudget& device : devices)
    shares.push_back(1 + static_cast<double>(device.bytes));
  const auto [least, most] = std::ranges::minmax(shares);
  if (most <= kSimilarBudgetRatio * least) std::ranges::fill(shares, 1);
  normalize(shares);
  return shares;
}

/// Gives each stage consecutive layers, and minimizes the largest ratio of a stage's load to its
/// entry in `weights`.
std::vector<Range> divide_layers(std::span<const double> loads, std::span<const double> weights) {
  const int64_t layers = std::ssize(loads);
  std::vector<Range> stages;
  const auto fill_up_to = [&](double level) {
    stages.clear();
    bool fits = true;
    for (int64_t stage = 0, end = 0; stage < std::ssize(weights); ++stage) {
      const int64_t begin = end;
      const int64_t furthest = layers - (std::ssize(weights) - 1 - stage);
      double room = level * weights[stage] - loads[end++];
      while (end < furthest && (furthest == layers || loads[end] <= room)) room -= loads[end++];
      fits &= room >= 0;
      stages.push_back({begin, end});
    }
    return fits;
  };
  double too_low = 0;
  double enough = 2 * std::accumulate(loads.begin(), loads.end(), 0.0) / std::ranges::min(weights);
  for (int round = 0; round < 64; ++round) {
    const double middle = (too_low + enough) / 2;
    (fill_up_to(middle) ? enough : too_low) = middle;
  }
  fill_up_to(enough);
  return stages;
}

/// Returns each layer's bytes of weights and KV cache. The embedding counts with the first layer,
/// and the LM head with the last.
std::vector<double> layer_loads(const Graph& model, const RuntimeConfig& config) {
  const MemoryProfile profile(model, config);
  const std::vector<int> starts = layer_starts(model);
  std::vector<double> loads(model.config.layers.size());
  for (int unit = 0, layer = 0; unit <= model.lm_head(); ++unit) {
    if (layer + 1 < std::ssize(loads) && unit == starts[layer + 1]) ++layer;
    loads[layer] += static_cast<double>(profile.units[unit].weights + profile.units[unit].kv);
  }
  return loads;
}

Hardware hardware_for_rank(const ParallelPlan& parallel, int rank, const Hardware& hardware) {
  const RankResources& own = parallel.rank_resources[rank];
  int cpu_ranks = 0;
  int threads = 0;
  for (const RankResources& resources : parallel.rank_resources) {
    if (resources.host != own.host || !resources.device.name.is_host()) continue;
    ++cpu_ranks;
    threads += resources.threads;
  }
  return own.device.name.is_host() ? hardware.with_host_share(own.device.name, cpu_ranks, threads)
                                   : hardware;
}

RankLinks rank_links_of(const ParallelPlan& parallel, int rank, const Hardware& hardware) {
  const auto link_to = [&](int64_t other) {
    return hardware.link_between(parallel.rank_resources[rank], parallel.rank_resources[other]);
  };
  const Range group = parallel.mesh.group_of(rank);
  RankLinks links{.group_size = parallel.mesh.tp};
  for (int64_t other = group.begin; other < group.end; ++other) {
    if (other == rank) continue;
    const LinkSpeed link = link_to(other);
    links.group = {std::max(links.group.latency, link.latency),
                   std::min(links.group.bytes_per_second, link.bytes_per_second)};
  }
  if (group.end < parallel.mesh.ranks()) links.next_stage = link_to(rank + parallel.mesh.tp);
  return links;
}

class ParallelSearch {
 public:
  explicit ParallelSearch(const PlacementProblem& problem)
      : problem_(problem), parallel_(*problem.parallel) {
    hardware_.reserve(parallel_.rank_resources.size());
    for (int rank = 0; rank < parallel_.mesh.ranks(); ++rank) {
      hardware_.push_back(hardware_for_rank(parallel_, rank, *problem.hardware));
    }
    if (parallel_.mesh.pp > 1) loads_ = layer_loads(*problem.model, problem.config);
  }

  /// Looks for shares that fit. Replicated weights do not shrink with a share, so each round
  /// corrects the shares by the memory that the shards really take.
  bool divide() {
    std::vector<double> shares = initial_shares(problem_.devices);
    make_shards(shares);
    const std::vector<RankPlacement> first = ranks_;
    for (int round = 0; !all_have_placements(); ++round) {
      if (round < kCorrections && correct_shares(shares)) {
        make_shards(shares);
        continue;
      }
      ranks_ = first;
      offload_ = problem_.offload;
      return offload_ && all_have_placements();
    }
    return true;
  }

  /// Call this after `divide`. All ranks run the same forward calls, so all use the smallest chunk
  /// size.
  ParallelPlacement place() {
    int64_t chunk = limits::kChunkTokens;
    for (const bool is_final : {false, true}) {
      for (size_t rank = 0; rank < ranks_.size(); ++rank) {
        Placement& placement = ranks_[rank].placement;
        if (is_final && placement.config.chunk_tokens == chunk) continue;
        PlacementProblem own = problem_of(rank);
        if (is_final) own.min_chunk_tokens = own.max_chunk_tokens = chunk;
        std::optional<Placement> found = search(own);
        if (!found) fail<Error>("rank {} has lost its placement", rank);
        placement = std::move(*found);
        chunk = std::min(chunk, placement.config.chunk_tokens);
      }
    }
    for (RankPlacement& rank : ranks_) {
      const std::vector<PlacementUnit>& units = rank.shard->model.units;
      for (size_t unit = 0; unit < units.size(); ++unit) {
        rank.placement.units[unit].streamed &= std::ranges::any_of(
            units[unit].nodes, [](const Node& node) { return !node.parameters.empty(); });
      }
    }
    return {parallel_, std::move(ranks_)};
  }

 private:
  void make_shards(const std::vector<double>& shares) {
    std::vector<double> stage_shares(parallel_.mesh.pp);
    for (size_t rank = 0; rank < shares.size(); ++rank)
      stage_shares[rank / parallel_.mesh.tp] += shares[rank];
    const std::vector<Range> all = {{0, std::ssize(problem_.model->config.layers)}};
    ranks_ = shard_for_ranks(parallel_, *problem_.model, shares,
                             loads_.empty() ? all : divide_layers(loads_, stage_shares));
  }

  PlacementProblem problem_of(size_t rank) const {
    PlacementProblem own = problem_;
    own.parallel = nullptr;
    own.model = &ranks_[rank].shard->model;
    own.hardware = &hardware_[rank];
    own.devices = {problem_.devices[rank]};
    own.offload = offload_;
    own.config.threads = parallel_.rank_resources[rank].threads;
    return own;
  }

  bool all_have_placements() const {
    for (size_t rank = 0; rank < ranks_.size(); ++rank) {
      if (!has_placement(problem_of(rank))) return false;
    }
    return true;
  }

  /// Returns false if no shares can fit, because the budgets are too small in total.
  bool correct_shares(std::vector<double>& shares) const {
    double spare = 0;
    for (size_t rank = 0; rank < ranks_.size(); ++rank) {
      PlacementProblem own = problem_of(rank);
      const auto budget = static_cast<double>(own.devices.front().bytes);
      // Use 1 and not the problem's minimum, so that shares found for large chunks are also found
      // for small ones.
      own.config.chunk_tokens = 1;
      const Placement resident{own.config, own.devices, Assignment(own.model->units.size(), {0})};
      const auto taken = static_cast<double>(
          resident.arena_layouts(MemoryProfile(*own.model, own.config)).front().total());
      spare += budget - taken;
      shares[rank] *= (1 + budget) / taken;
    }
    normalize(shares);
    return spare >= 0;
  }

  const PlacementProblem& problem_;
  const ParallelPlan& parallel_;
  bool offload_ = false;
  std::vector<Hardware> hardware_;
  std::vector<double> loads_;
  std::vector<RankPlacement> ranks_;
};

}  // namespace

std::optional<ParallelPlacement> search_parallel(const PlacementProblem& problem) {
  ParallelSearch search(problem);
  return search.divide() ? std::optional(search.place()) : std::nullopt;
}

bool has_parallel_placement(const PlacementProblem& problem) {
  return ParallelSearch(problem).divide();
}

Timing parallel_timing(const ParallelPlacement& placed, const Hardware& hardware) {
  const ParallelPlan& parallel = placed.parallel;
  Timing total;
  Timing slowest;
  for (int rank = 0; rank < parallel.mesh.ranks(); ++rank) {
    const Hardware seen = hardware_for_rank(parallel, rank, hardware);
    const Timing own =
        CostModel(placed.ranks[rank].shard->model, seen, rank_links_of(parallel, rank, seen))
            .timing(placed.ranks[rank].placement);
    slowest = slowest.merged(own, [](double a, double b) { return std::max(a, b); });
    if (rank + 1 < parallel.mesh.group_of(rank).end) continue;
    total = total.merged(slowest, std::plus());
    slowest = {};
  }
  return total;
}

}  // namespace shardfit
