#include "plan/planner.h"

#include <algorithm>

#include "base/error.h"
#include "base/limits.h"
#include "model/passes/quantize.h"
#include "plan/parallel/mesh_choice.h"
#include "plan/parallel/rank_resources.h"
#include "plan/search/solve.h"
#include "shardfit/size.h"

namespace shardfit {
namespace {

constexpr int64_t kDefaultContext = 4096;

KvCache cache_for(const PlacementOptions& options) {
  const bool is_auto = options.activations == Activations::automatic;
  return options.kv_cache.value_or(is_auto ? KvCache::bits16 : KvCache::f32);
}

RuntimeConfig initial_runtime_config(const ModelConfig& model_config,
                                     const PlacementOptions& options, const Workload& workload,
                                     const Machine& machine) {
  const int64_t default_tokens = std::min(kDefaultContext, model_config.context_limit);
  const int64_t context = options.context.value_or(workload.context.value_or(default_tokens));
  if (model_config.learned_positions && context > model_config.context_limit) {
    fail("the model has learned only {} positions, so it cannot take a context of {} tokens",
         model_config.context_limit, context);
  }
  return {
      .context = check_in_range("--context", context, 1, limits::kContext),
      .batch = check_in_range("--batch", options.batch.value_or(workload.batch), 1, limits::kBatch),
      .kv = kv_encoding(cache_for(options)),
      .threads = process_threads(options, machine),
      .quantize_activations = options.activations == Activations::automatic};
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

void record_options(const PlacementOptions& options, Plan& plan) {
  const LoadSchemes schemes(options.quantize, options.quantize_head, options.group_size);
  plan.activations = options.activations;
  if (schemes.blocks) plan.quantize = schemes.blocks->name;
  if (schemes.lm_head) plan.quantize_head = schemes.lm_head->name;
  plan.group_size = options.group_size;
  plan.offload = options.offload;
  plan.adapter = options.adapter;
}

}  // namespace

Plan make_plan(const Graph& model, const PlacementOptions& options, const Workload& workload,
               const Machine& machine, uint64_t program_bytes, const Reporter& reporter) {
  const Hardware hardware = read_hardware(options.hardware);
  PlacementProblem problem{
      .model = &model,
      .hardware = &hardware,
      .offload = options.offload,
      .scoring = workload.scoring,
      .for_transformers = workload.for_transformers,
      .config = initial_runtime_config(model.config, options, workload, machine)};
  const std::vector<DeviceName> mapped = choose_strategy(options.device_map, reporter, problem);

  Plan plan =
      plan_best_mesh({problem, mapped, options, workload, machine, program_bytes, reporter});
  record_options(options, plan);
  plan.kv_cache = cache_for(options);
  plan.spare_host_bytes = spare_host_bytes(plan, options, machine);
  return plan;
}

Plan make_training_plan(const Graph& model, const PlacementOptions& options,
                        const Workload& workload, const TrainingConfig& training,
                        const Machine& machine, uint64_t program_bytes, const Reporter& reporter,
                        const Plan* given) {
  const Hardware hardware = read_hardware(options.hardware);
  PlacementProblem problem{
      .model = &model,
      .hardware = &hardware,
      .offload = options.offload,
      .config = initial_runtime_config(model.config, options, workload, machine)};
  problem.config.kv = KvEncoding::f32;
  problem.config.training = training;
  const std::vector<DeviceName> mapped = choose_strategy(options.device_map, reporter, problem);
  problem.devices = select_devices(options, machine, program_bytes, mapped);
  if (given != nullptr) {
    Json::Object stores;
    for (const ModulePlacement& entry : given->placements)
      stores.emplace_back(entry.module, entry.stored);
    const Json document = std::move(stores);
    problem.strategy = Strategy::given_map;
    problem.map = read_device_map({document, "the plan"}, model, reporter);
  }
  if (!problem.map.empty() && model.is_full_finetune() && model.tied() &&
      problem.map.front() != problem.map.back()) {
    fail("--full needs the tied embedding and head on one device");
  }
  Plan plan = solve(problem, options, workload, program_bytes).plan;
  record_options(options, plan);
  plan.kv_cache = KvCache::f32;
  return plan;
}

DoesNotFitError::DoesNotFitError(const Plan& plan)
    : Error(fmt::format("the model does not fit: memory is {} short",
                        format_size(plan.shortfall_bytes))),
      plan_(std::make_shared<const Plan>(plan)) {}

}  // namespace shardfit
