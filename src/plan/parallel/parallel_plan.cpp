#include "plan/parallel/parallel_plan.h"

#include <algorithm>
#include <set>

#include "base/error.h"

namespace shardfit {
namespace {

constexpr uint64_t kTransportBytes = 1 * kMiB;  // Per rank.

IndexRange to_index_range(Range range) {
  return {range.begin, range.end};
}

RankPlan rank_plan(const RankPlacement& rank, const RankResources& resources) {
  const Shard& shard = *rank.shard;
  const RuntimeConfig& config = rank.placement.config;
  RankPlan plan{resources.host,
                config.threads,
                rank.share,
                to_index_range(rank.layers),
                to_index_range(shard.query_heads),
                to_index_range(shard.kv_heads),
                to_index_range(shard.ffn),
                to_index_range(shard.experts),
                config.piece_bytes,
                config.gpu_workspace};
  for (size_t unit = 0; unit < shard.model.units.size(); ++unit) {
    if (rank.placement.units[unit].streamed)
      plan.streamed.push_back(shard.model.units[unit].module);
  }
  return plan;
}

// A module is shown on the first device of its stage, and on disk if any rank streams its part.
std::vector<ModulePlacement> summarize(const Graph& model, const Plan& plan) {
  const std::vector<int> starts = layer_starts(model);
  std::vector<DeviceBudget> devices;
  Assignment assignment(model.units.size(), UnitPlacement{0});
  for (int rank = 0; rank < std::ssize(plan.ranks); ++rank) {
    devices.push_back(budget_of(plan.devices[rank]));
    const RankPlan& part = plan.ranks[rank];
    const std::set<std::string> streamed(part.streamed.begin(), part.streamed.end());
    for (int unit = rank < plan.tp ? 0 : starts[part.layers.from]; unit <= model.lm_head();
         ++unit) {
      assignment[unit].device = rank - rank % plan.tp;
      assignment[unit].streamed |= streamed.contains(model.units[unit].module);
    }
  }
  return module_placements(model, assignment, devices);
}

Assignment rank_assignment(const Graph& shard, const RankPlan& plan, int rank) {
  std::set<std::string> streamed(plan.streamed.begin(), plan.streamed.end());
  Assignment assignment;
  assignment.reserve(shard.units.size());
  for (const PlacementUnit& unit : shard.units)
    assignment.push_back({0, streamed.erase(unit.module) > 0});
  if (streamed.empty()) return assignment;
  fail("the plan has rank {} stream {}, which is not among its modules", rank,
       quote(*streamed.begin()));
}

std::vector<Range> layers_of(const Plan& plan, int64_t layers) {
  std::vector<Range> stages;
  for (int rank = 0; rank < std::ssize(plan.ranks); ++rank) {
    const Range given{plan.ranks[rank].layers.from, plan.ranks[rank].layers.to};
    if (rank % plan.tp == 0) stages.push_back({stages.empty() ? 0 : stages.back().end, given.end});
    const bool is_last = std::ssize(stages) == plan.pp;
    if (given == stages.back() && !given.empty() &&
        (is_last ? given.end == layers : given.end < layers))
      continue;
    fail("the plan's stages must each take some of the model's {} layers, in order and all of them",
         layers);
  }
  return stages;
}

}  // namespace

ParallelPlan::ParallelPlan(const Graph& model, const DeviceMesh& shape, TpPlan rules,
                           std::vector<RankResources> resources, const Reporter& reporter)
    : mesh(shape),
      tp_plan(std::move(rules)),
      splits(resolve_tp_plan(tp_plan, model, reporter)),
      rank_resources(std::move(resources)) {
  if (mesh.pp <= std::ssize(model.config.layers)) return;
  fail("--pp is {}, but a stage takes at least one layer, and the model has {}", mesh.pp,
       model.config.layers.size());
}

std::vector<RankPlacement> shard_for_ranks(const ParallelPlan& parallel, const Graph& model,
                                           std::span<const double> shares,
                                           std::span<const Range> layers) {
  const auto size = static_cast<size_t>(parallel.mesh.tp);
  std::vector<RankPlacement> ranks;
  for (int stage = 0; stage < parallel.mesh.pp; ++stage) {
    for (Shard& each : shard(model, parallel.splits,
                             {stage, layers[stage], shares.subspan(stage * size, size)})) {
      ranks.push_back(
          {shares[ranks.size()], layers[stage], std::make_shared<const Shard>(std::move(each))});
    }
  }
  return ranks;
}

void record_parallel_placement(const Graph& model, const ParallelPlacement& placed,
                               uint64_t program_bytes, Plan& plan) {
  const ParallelPlan& parallel = placed.parallel;
  std::vector<Plan> parts(placed.ranks.size());
  for (size_t rank = 0; rank < parts.size(); ++rank) {
    record_placement(placed.ranks[rank].shard->model, placed.ranks[rank].placement, kTransportBytes,
                     parts[rank]);
  }
  const auto total = [&](uint64_t Plan::*bytes) {
    uint64_t sum = 0;
    for (const Plan& part : parts) sum += part.*bytes;
    return sum;
  };
  // Host memory is reported per process. With several processes, the largest counts.
  const auto per_process = [&](uint64_t Plan::*bytes) {
    const Plan& largest = *std::ranges::max_element(parts, {}, &Plan::predicted_peak_rss_bytes);
    if (parallel.rank_resources.front().host.empty()) return program_bytes + total(bytes);
    // Each process builds the graph of the whole model before it takes its shard.
    return program_bytes + largest.*bytes +
           tensor_bookkeeping_bytes(model, placed.ranks.front().placement.config);
  };
  record_runtime_config(placed.ranks.front().placement.config, plan);
  plan.idle_modules = parts.front().idle_modules;
  plan.offloaded_bytes = total(&Plan::offloaded_bytes);
  plan.shortfall_bytes = total(&Plan::shortfall_bytes);
  plan.fits = plan.shortfall_bytes == 0;
  plan.host_overhead_bytes = per_process(&Plan::host_overhead_bytes);
  plan.predicted_peak_rss_bytes = per_process(&Plan::predicted_peak_rss_bytes);

  plan.tp = parallel.mesh.tp;
  plan.pp = parallel.mesh.pp;
  plan.tp_source = parallel.tp_plan.source;
  plan.tp_rules = parallel.tp_plan.rules;
  plan.devices.clear();
  plan.ranks.clear();
  plan.threads = 0;
  for (size_t rank = 0; rank < parts.size(); ++rank) {
    plan.devices.push_back(parts[rank].devices.front());
    plan.ranks.push_back(rank_plan(placed.ranks[rank], parallel.rank_resources[rank]));
    plan.threads = std::min(plan.threads + parts[rank].threads, limits::kThreads);
  }
  plan.placements = summarize(model, plan);
}

ParallelPlacement parallel_placement_of(const Plan& plan, const Graph& model) {
  const DeviceMesh mesh{
      static_cast<int>(check_in_range("the plan's tp", plan.tp, 1, limits::kRanks)),
      static_cast<int>(check_in_range("the plan's pp", plan.pp, 1, limits::kRanks))};
  if (std::ssize(plan.ranks) != mesh.ranks() || std::ssize(plan.devices) != mesh.ranks()) {
    fail("the plan has {} ranks, and must have a device for each", mesh.ranks());
  }
  std::vector<RankResources> rank_resources;
  std::vector<double> shares;
  for (const RankPlan& rank : plan.ranks) {
    constexpr double kMinShare = 1e-9;
    if (!(rank.share >= kMinShare && rank.share <= 1)) {
      fail("the plan gives rank {} a share of {}, outside the limits of {} to 1",
           rank_resources.size(), rank.share, kMinShare);
    }
    const DeviceBudget device = budget_of(plan.devices[rank_resources.size()]);
    const int64_t threads = check_in_range("a rank's threads", rank.threads, 1, limits::kThreads);
    rank_resources.push_back({device, device.name, static_cast<int>(threads), rank.host});
    shares.push_back(rank.share);
  }
  ParallelPlacement placed{
      ParallelPlan(model, mesh, {plan.tp_source, plan.tp_rules}, rank_resources, {})};
  placed.ranks = shard_for_ranks(placed.parallel, model, shares,
                                 layers_of(plan, std::ssize(model.config.layers)));
  for (int index = 0; index < mesh.ranks(); ++index) {
    RankPlacement& rank = placed.ranks[index];
    rank.placement = {runtime_config_of(plan, model.config),
                      {rank_resources[index].device},
                      rank_assignment(rank.shard->model, plan.ranks[index], index),
                      {plan.devices[index].expert_cache_bytes}};
    rank.placement.config.threads = rank_resources[index].threads;
    rank.placement.config.piece_bytes = plan.ranks[index].piece_bytes;
    rank.placement.config.gpu_workspace = plan.ranks[index].gpu_workspace_bytes;
  }
  if (summarize(model, plan) != plan.placements) {
    fail("the plan's placements only summarize its ranks, and cannot be changed by themselves");
  }
  return placed;
}

}  // namespace shardfit
