#include "plan/planner.h"

#include <algorithm>

#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"
#include "plan/options.h"
#include "plan/parallel/parallel_search.h"
#include "plan/parallel/rank_resources.h"
#include "plan/search/solve.h"

namespace shardfit {
namespace {

// A smaller speedup is within the cost model's error, and not worth the extra memory of ranks.
constexpr double kMinSpeedup = 1.1;

KvCache cache_for(const PlanRequest& request) {
  if (request.training) return KvCache::f32;
  const bool allows_bf16 = request.options.activations == Activations::automatic &&
                           !request.graph->config.needs_f32_kv_cache;
  return request.options.kv_cache.value_or(allows_bf16 ? KvCache::bits16 : KvCache::f32);
}

RuntimeConfig initial_runtime_config(const PlanRequest& request, const Machine& machine) {
  const ModelConfig& model = request.graph->config;
  const PlacementOptions& options = request.options;
  const int64_t context = options.context.value_or(
      request.workload.context.value_or(std::min(kDefaultContext, model.context_limit)));
  if (model.learned_positions && context > model.context_limit) {
    fail("the model has learned only {} positions, so it cannot take a context of {} tokens",
         model.context_limit, context);
  }
  const int64_t batch = options.batch.value_or(request.workload.batch);
  return {.context = check_in_range("--context", context, 1, limits::kContext),
          .batch = check_in_range("--batch", batch, 1, limits::kBatch),
          .kv = kv_encoding(cache_for(request)),
          .threads = process_threads(options, machine),
          .quantize_activations = options.activations == Activations::automatic,
          .training = request.training};
}

void choose_strategy(const std::string& name, const Reporter& reporter, PlacementProblem& problem) {
  static const std::map<std::string, Strategy> kStrategies = {
      {"auto", Strategy::automatic},
      {"balanced", Strategy::balanced},
      {"balanced_low_0", Strategy::balanced_low_0},
      {"sequential", Strategy::sequential}};
  if (const auto found = kStrategies.find(name); found != kStrategies.end()) {
    problem.strategy = found->second;
    return;
  }
  if (std::error_code unknown; !fs::exists(name, unknown)) {
    fail("--device-map {} is neither auto, balanced, balanced_low_0, sequential nor a JSON file",
         quote(name));
  }
  const Json document = Json::read(name, limits::kConfigBytes);
  problem.map = read_device_map(JsonField(document, name), *problem.model, reporter);
}

// Plans with ranks or a user's device map may list only GPUs although the options allow the host.
// Returns the host budget that recovery can then fall back on.
uint64_t spare_host_bytes(const Plan& plan, const PlacementOptions& options, Machine machine) {
  const auto is_host = [](const DevicePlan& device) { return budget_of(device).name.is_host(); };
  if (!options.offload || std::ranges::any_of(plan.devices, is_host)) return 0;
  machine.usable_gpus = Machine().usable_gpus;
  machine.gpu = [](int /*index*/) { return GpuMemory(); };
  uint64_t bytes = 0;
  for (const DeviceBudget& device : select_devices(options, machine, plan.host_overhead_bytes)) {
    if (device.name.is_host()) bytes += device.bytes;
  }
  return bytes;
}

Hardware read_hardware(const fs::path& path) {
  if (path.empty()) return {};
  const Json document = Json::read(path, limits::kConfigBytes);
  return Hardware(JsonField(document, path.string()));
}

std::string flags_of(const Plan& plan) {
  if (plan.pp == 1) return plan.tp == 1 ? "a layer split" : fmt::format("--tp {}", plan.tp);
  return fmt::format("{}--pp {}", plan.tp == 1 ? "" : fmt::format("--tp {} ", plan.tp), plan.pp);
}

/// Plans for the mesh that `--tp` and `--pp` name. For `--tp auto`, it picks the fastest mesh that
/// fits. `problem` has no devices yet.
struct MeshChooser {
  const PlanRequest& request;
  const PlacementProblem& problem;
  const Machine& machine;
  const Reporter& reporter;
  const PlacementOptions& options = request.options;

  ExecutionPlan run() const {
    check_in_range("--tp", options.tp.value_or(1), 1, limits::kRanks);
    check_in_range("--pp", options.pp, 1, limits::kRanks);
    check_in_range("--tp times --pp", int64_t{options.tp.value_or(1)} * options.pp, 1,
                   limits::kRanks);
    const std::vector<DeviceMesh> meshes =
        options.tp ? std::vector{requested_mesh()} : candidates();
    std::vector<Solution> solutions;
    solutions.reserve(meshes.size());
    for (const DeviceMesh& mesh : meshes) solutions.push_back(solve_as(mesh));
    const Solution* best = &solutions.front();
    for (const Solution& other : solutions) {
      if (is_better(other, *best)) best = &other;
    }
    ExecutionPlan chosen = best->plan;
    Plan& plan = chosen.report;
    if (!options.tp)
      plan.notes.push_back(
          fmt::format("--tp auto chose {}: {}", flags_of(plan), reason(solutions, *best)));
    if (options.tp && plan.ranks.empty()) note_if_tp_is_faster(*best, plan);
    if (options.tp == 1 && options.tp_plan != "auto") {
      resolve_tp_plan(choose_tp_plan(options.tp_plan, model()), model(), reporter);
      plan.notes.emplace_back("--tp-plan has no effect without --tp");
    }
    return chosen;
  }

  const Graph& model() const { return *problem.model; }

  /// Returns why tensor and pipeline parallelism cannot be used, or null if they can.
  const char* why_no_ranks() const {
    if (request.training) return "training does not support them";
    if (problem.for_transformers) return "--export-device-map describes a layer split";
    if (problem.strategy != Strategy::automatic) return "--device-map describes a layer split";
    return model().is_generic ? "shardfit cannot run this family" : nullptr;
  }

  std::vector<DeviceBudget> devices() const {
    std::vector<DeviceName> mapped;
    for (const auto& store : problem.map) {
      if (store) mapped.push_back(*store);
    }
    return select_devices(options, machine, request.program_bytes, mapped);
  }

  DeviceMesh requested_mesh() const {
    const DeviceMesh mesh{options.tp.value_or(1), options.pp};
    if (machine.processes == 1 || mesh.ranks() == machine.processes) return mesh;
    fail(
        "the launcher has started {0} processes, but --tp and --pp make {1} {2}; their product "
        "must be {0}, or pass --tp auto",
        machine.processes, mesh.ranks(), mesh.ranks() == 1 ? "rank" : "ranks");
  }

  // Returns the meshes for `--tp auto`, from the least communication to the most.
  std::vector<DeviceMesh> candidates() const {
    const bool has_launcher = machine.processes > 1;
    const int ranks =
        has_launcher ? machine.processes : static_cast<int>(possible_ranks(devices()).size());
    if (options.pp > 1) {
      if (ranks == 1) return {{1, options.pp}};
      if (ranks % options.pp == 0) return {{ranks / options.pp, options.pp}};
      fail("--pp {} does not divide the {} {}", options.pp, ranks,
           has_launcher ? "processes" : "devices");
    }
    if (!has_launcher) {
      return ranks == 1 || why_no_ranks() != nullptr
                 ? std::vector{DeviceMesh()}
                 : std::vector{DeviceMesh(), DeviceMesh{ranks, 1}};
    }
    std::vector<DeviceMesh> meshes;
    for (int tp = 1; tp <= ranks; ++tp) {
      const bool has_layers = tp == ranks || ranks / tp <= std::ssize(model().config.layers);
      if (ranks % tp == 0 && has_layers) meshes.push_back({tp, ranks / tp});
    }
    return meshes;
  }

  ParallelPlan parallel_plan_for(const DeviceMesh& mesh, const Reporter& rule_reporter) const {
    if (const char* reason = why_no_ranks()) fail("--tp and --pp cannot be used: {}", reason);
    TpPlan rules = mesh.tp > 1 ? choose_tp_plan(options.tp_plan, model()) : TpPlan();
    return {model(), mesh, std::move(rules),
            machine.processes > 1
                ? machine.gather_rank_resources()
                : thread_rank_resources(options, machine, request.program_bytes, mesh.ranks()),
            rule_reporter};
  }

  PlacementProblem problem_for(const ParallelPlan& parallel) const {
    PlacementProblem mesh_problem = problem;
    mesh_problem.parallel = &parallel;
    for (const RankResources& resources : parallel.rank_resources)
      mesh_problem.devices.push_back(resources.device);
    return mesh_problem;
  }

  Solution solve_as(const DeviceMesh& mesh) const {
    if (mesh.ranks() == 1) {
      PlacementProblem mesh_problem = problem;
      mesh_problem.devices = devices();
      return solve(request, mesh_problem);
    }
    const ParallelPlan parallel = parallel_plan_for(mesh, reporter);
    Solution solution = solve(request, problem_for(parallel));
    const bool ignores_gpus = options.devices.empty() && options.max_memory.empty() &&
                              parallel.rank_resources.front().device.name.is_host() &&
                              machine.gpu_count() > 0;
    if (ignores_gpus) {
      solution.plan.report.notes.emplace_back(
          "there are fewer GPUs than ranks, so the ranks use the CPU");
    }
    return solution;
  }

  static bool is_better(const Solution& one, const Solution& other) {
    if (one.plan.report.fits != other.plan.report.fits) return one.plan.report.fits;
    if (!one.plan.report.fits)
      return one.plan.report.shortfall_bytes < other.plan.report.shortfall_bytes;
    return one.timing.request * kMinSpeedup <= other.timing.request;
  }

  std::string reason(const std::vector<Solution>& solutions, const Solution& best) const {
    if (solutions.size() == 1) {
      if (best.plan.parallel) return "no other division has that many ranks";
      return why_no_ranks() != nullptr ? why_no_ranks()
                                       : "there is only one device to divide it among";
    }
    std::vector<std::string> others;
    for (const Solution& other : solutions) {
      if (&other == &best) continue;
      const std::string name = flags_of(other.plan.report);
      others.push_back(other.plan.report.fits
                           ? fmt::format("{} would take {:.2f} times as long", name,
                                         other.timing.request / best.timing.request)
                           : name + " does not fit");
    }
    return "by the speeds of the devices and their links, " + join(others, ", and ");
  }

  // Ranks that share one CPU are no faster together, unless `--hardware` says so.
  void note_if_tp_is_faster(const Solution& split, Plan& plan) const {
    if (!plan.fits || why_no_ranks() != nullptr || plan.devices.size() < 2) return;
    const std::vector<DeviceBudget> ranks = possible_ranks(devices());
    const DeviceName first = ranks.front().name;
    if (ranks.size() < 2 || (first.is_host() && !problem.hardware->has_speed_of(first))) return;
    try {
      const ParallelPlan parallel = parallel_plan_for({static_cast<int>(ranks.size()), 1}, {});
      PlacementProblem mesh_problem = problem_for(parallel);
      mesh_problem.config.context = plan.context;
      mesh_problem.config.batch = plan.batch;
      // Trying every chunk size on every rank would take longer than the plan itself.
      mesh_problem.min_chunk_tokens = mesh_problem.max_chunk_tokens = plan.chunk_tokens;
      const std::optional<ParallelPlacement> placed = search_parallel(mesh_problem);
      if (!placed) return;
      const double gain =
          split.timing.request / parallel_timing(*placed, *problem.hardware).request;
      if (gain < kMinSpeedup) return;
      plan.notes.push_back(
          fmt::format("--tp {} is predicted to be {:.1f} times as fast", ranks.size(), gain));
    } catch (const InputError&) {
      // The tensor-parallel plan in the model's config is invalid, which matters only with --tp.
      return;
    }
  }
};

}  // namespace

ExecutionPlan plan_graph(const PlanRequest& request, const Machine& machine,
                         const Reporter& reporter) {
  const Graph& graph = *request.graph;
  const Hardware hardware = read_hardware(request.options.hardware);
  PlacementProblem problem{.model = &graph,
                           .hardware = &hardware,
                           .strategy = Strategy::given_map,
                           .map = request.device_map,
                           .offload = request.options.offload,
                           .scoring = request.workload.scoring,
                           .for_transformers = request.workload.for_transformers,
                           .config = initial_runtime_config(request, machine),
                           .min_chunk_tokens = request.min_chunk_tokens,
                           .max_chunk_tokens = request.max_chunk_tokens,
                           .free_host_bytes = machine.memory.bytes};
  if (problem.map.empty()) choose_strategy(request.options.device_map, reporter, problem);
  if (!problem.map.empty() && graph.is_full_finetune() && graph.tied() &&
      problem.map.front() != problem.map.back()) {
    fail("--full needs the tied embedding and LM head on one device");
  }
  ExecutionPlan plan = MeshChooser{request, problem, machine, reporter}.run();
  record_options(request.options, plan.report);
  plan.report.kv_cache = cache_for(request);
  plan.report.spare_host_bytes = spare_host_bytes(plan.report, request.options, machine);
  return plan;
}

}  // namespace shardfit
