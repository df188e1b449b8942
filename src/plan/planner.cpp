#include "plan/planner.h"

#include <algorithm>

#include "base/error.h"
#include "base/limits.h"
#include "plan/options.h"
#include "plan/parallel/mesh_choice.h"
#include "plan/parallel/rank_resources.h"

namespace shardfit {
namespace {

KvCache cache_for(const PlanRequest& request) {
  if (request.training) return KvCache::f32;
  const bool is_auto = request.options.activations == Activations::automatic;
  return request.options.kv_cache.value_or(is_auto ? KvCache::bits16 : KvCache::f32);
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

// Returns the devices that a map file names.
std::vector<DeviceName> choose_strategy(const std::string& name, const Reporter& reporter,
                                        PlacementProblem& problem) {
  static const std::map<std::string, Strategy> kStrategies = {
      {"auto", Strategy::automatic},
      {"balanced", Strategy::balanced},
      {"balanced_low_0", Strategy::balanced_low_0},
      {"sequential", Strategy::sequential}};
  if (const auto found = kStrategies.find(name); found != kStrategies.end()) {
    problem.strategy = found->second;
    return {};
  }
  if (std::error_code unknown; !fs::exists(name, unknown)) {
    fail("--device-map {} is neither auto, balanced, balanced_low_0, sequential nor a JSON file",
         quote(name));
  }
  const Json document = Json::read(name, limits::kConfigBytes);
  problem.strategy = Strategy::given_map;
  problem.map = read_device_map(JsonField(document, name), *problem.model, reporter);
  std::vector<DeviceName> named;
  for (const auto& store : problem.map) {
    if (store) named.push_back(*store);
  }
  return named;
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
                           .max_chunk_tokens = request.max_chunk_tokens};
  std::vector<DeviceName> mapped;
  if (problem.map.empty()) mapped = choose_strategy(request.options.device_map, reporter, problem);
  if (!problem.map.empty() && graph.is_full_finetune() && graph.tied() &&
      problem.map.front() != problem.map.back()) {
    fail("--full needs the tied embedding and LM head on one device");
  }
  ExecutionPlan plan = plan_best_mesh(request, problem, mapped, machine, reporter);
  record_options(request.options, plan.report);
  plan.report.kv_cache = cache_for(request);
  plan.report.spare_host_bytes = spare_host_bytes(plan.report, request.options, machine);
  return plan;
}

}  // namespace shardfit
