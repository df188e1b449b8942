#include "plan/team_search.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"

namespace shardfit {
namespace {

// Budgets within this ratio get even shares. Even shares are the fastest, and two identical GPUs
// never have exactly the same free memory.
constexpr double kAlikeBudgets = 1.1;
constexpr int kCorrections = 4;

void normalize(std::vector<double>& shares) {
  constexpr double kLeast = 1e-6;
  const double sum = std::accumulate(shares.begin(), shares.end(), 0.0);
  for (double& share : shares) share = std::max(share / sum, kLeast);
}

std::vector<double> first_shares(const std::vector<DeviceBudget>& devices) {
  std::vector<double> shares;
  shares.reserve(devices.size());
  for (const DeviceBudget& device : devices)
    shares.push_back(1 + static_cast<double>(device.bytes));
  const auto [least, most] = std::ranges::minmax(shares);
  if (most <= kAlikeBudgets * least) std::ranges::fill(shares, 1);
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
std::vector<double> layer_loads(const Graph& model, const Sizing& sizing) {
  const Footprint footprint(model, sizing);
  const std::vector<int> starts = layer_starts(model);
  std::vector<double> loads(model.config.layers.size());
  for (int unit = 0, layer = 0; unit <= model.lm_head(); ++unit) {
    if (layer + 1 < std::ssize(loads) && unit == starts[layer + 1]) ++layer;
    loads[layer] += static_cast<double>(footprint.units[unit].weights + footprint.units[unit].kv);
  }
  return loads;
}

Hardware as_seen_by(const Team& team, int rank, const Hardware& hardware) {
  const Seat& own = team.seats[rank];
  int sharers = 0;
  int threads = 0;
  for (const Seat& seat : team.seats) {
    if (seat.host != own.host || !seat.device.name.is_host()) continue;
    ++sharers;
    threads += seat.threads;
  }
  return own.device.name.is_host() ? hardware.shared(own.device.name, sharers, threads) : hardware;
}

Wiring wiring_of(const Team& team, int rank, const Hardware& hardware) {
  const auto wire_to = [&](int64_t other) {
    return hardware.wire(team.seats[rank], team.seats[other]);
  };
  const Range group = team.grid.group_of(rank);
  Wiring wiring{.group_size = team.grid.tp};
  for (int64_t other = group.begin; other < group.end; ++other) {
    if (other == rank) continue;
    const Wire wire = wire_to(other);
    wiring.group = {std::max(wiring.group.latency, wire.latency),
                    std::min(wiring.group.bytes_per_second, wire.bytes_per_second)};
  }
  if (group.end < team.grid.ranks()) wiring.onward = wire_to(rank + team.grid.tp);
  return wiring;
}

class TeamSearch {
 public:
  explicit TeamSearch(const Problem& problem) : problem_(problem), team_(*problem.team) {
    hardware_.reserve(team_.seats.size());
    for (int rank = 0; rank < team_.grid.ranks(); ++rank) {
      hardware_.push_back(as_seen_by(team_, rank, *problem.hardware));
    }
    if (team_.grid.pp > 1) loads_ = layer_loads(*problem.model, problem.sizing);
  }

  /// Looks for shares that fit. Replicated weights do not shrink with a share, so each round
  /// corrects the shares by the memory that the shards really take.
  bool divide() {
    std::vector<double> shares = first_shares(problem_.devices);
    cut(shares);
    const std::vector<RankPlacement> first = ranks_;
    for (int round = 0; !all_have_placements(); ++round) {
      if (round < kCorrections && correct(shares)) {
        cut(shares);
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
  TeamPlacement place() {
    int64_t chunk = limits::kChunkTokens;
    for (const bool is_final : {false, true}) {
      for (size_t rank = 0; rank < ranks_.size(); ++rank) {
        Placement& placement = ranks_[rank].placement;
        if (is_final && placement.sizing.chunk_tokens == chunk) continue;
        Problem own = problem_of(rank);
        if (is_final) own.least_chunk_tokens = own.most_chunk_tokens = chunk;
        std::optional<Placement> found = search(own);
        if (!found) fail<Error>("rank {} has lost its placement", rank);
        placement = std::move(*found);
        chunk = std::min(chunk, placement.sizing.chunk_tokens);
      }
    }
    for (RankPlacement& rank : ranks_) {
      const std::vector<PlacementUnit>& units = rank.shard->model.units;
      for (size_t unit = 0; unit < units.size(); ++unit) {
        rank.placement.homes[unit].streamed &= std::ranges::any_of(
            units[unit].nodes, [](const Node& step) { return !step.parameters.empty(); });
      }
    }
    return {team_, std::move(ranks_)};
  }

 private:
  void cut(const std::vector<double>& shares) {
    std::vector<double> of_stages(team_.grid.pp);
    for (size_t rank = 0; rank < shares.size(); ++rank)
      of_stages[rank / team_.grid.tp] += shares[rank];
    const std::vector<Range> all = {{0, std::ssize(problem_.model->config.layers)}};
    ranks_ = cut_for(team_, *problem_.model, shares,
                     loads_.empty() ? all : divide_layers(loads_, of_stages));
  }

  Problem problem_of(size_t rank) const {
    Problem own = problem_;
    own.team = nullptr;
    own.model = &ranks_[rank].shard->model;
    own.hardware = &hardware_[rank];
    own.devices = {problem_.devices[rank]};
    own.offload = offload_;
    own.sizing.threads = team_.seats[rank].threads;
    return own;
  }

  bool all_have_placements() const {
    for (size_t rank = 0; rank < ranks_.size(); ++rank) {
      if (!has_placement(problem_of(rank))) return false;
    }
    return true;
  }

  /// Returns false if no shares can fit, because the budgets are too small in total.
  bool correct(std::vector<double>& shares) const {
    double spare = 0;
    for (size_t rank = 0; rank < ranks_.size(); ++rank) {
      Problem own = problem_of(rank);
      const auto budget = static_cast<double>(own.devices.front().bytes);
      // Use 1 and not the problem's minimum, so that shares found for large chunks are also found
      // for small ones.
      own.sizing.chunk_tokens = 1;
      const Placement resident{own.sizing, own.devices, Assignment(own.model->units.size(), {0})};
      const auto taken =
          static_cast<double>(resident.uses(Footprint(*own.model, own.sizing)).front().total());
      spare += budget - taken;
      shares[rank] *= (1 + budget) / taken;
    }
    normalize(shares);
    return spare >= 0;
  }

  const Problem& problem_;
  const Team& team_;
  bool offload_ = false;
  std::vector<Hardware> hardware_;
  std::vector<double> loads_;
  std::vector<RankPlacement> ranks_;
};

}  // namespace

std::optional<TeamPlacement> search_team(const Problem& problem) {
  TeamSearch search(problem);
  return search.divide() ? std::optional(search.place()) : std::nullopt;
}

bool team_has_placement(const Problem& problem) {
  return TeamSearch(problem).divide();
}

Timing time_team(const TeamPlacement& placed, const Hardware& hardware) {
  const Team& team = placed.team;
  Timing total;
  Timing slowest;
  for (int rank = 0; rank < team.grid.ranks(); ++rank) {
    const Hardware seen = as_seen_by(team, rank, hardware);
    const Timing own = CostModel(placed.ranks[rank].shard->model, seen, wiring_of(team, rank, seen))
                           .timing(placed.ranks[rank].placement);
    slowest = {std::max(slowest.request, own.request), std::max(slowest.token, own.token)};
    if (rank + 1 < team.grid.group_of(rank).end) continue;
    total = {total.request + slowest.request, total.token + slowest.token};
    slowest = {};
  }
  return total;
}

}  // namespace shardfit
