#include "plan/planner.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"
#include "model/passes.h"
#include "plan/for_transformers.h"
#include "plan/shortfall.h"
#include "plan/staging.h"
#include "shardfit/size.h"

namespace shardfit {
namespace {

constexpr int64_t kDefaultContext = 4096;
constexpr int64_t kUsefulContext = 256;

KvCache cache_for(const PlacementOptions& options) {
  const bool rounded = options.activations == Activations::automatic;
  return options.kv_cache.value_or(rounded ? KvCache::bits16 : KvCache::f32);
}

Sizing sizing_for(const Spec& spec, const PlacementOptions& options, const Workload& workload,
                  const Machine& machine) {
  const int64_t usual = std::min(kDefaultContext, spec.context_limit);
  const int64_t context = options.context.value_or(workload.context.value_or(usual));
  if (spec.learned_positions && context > spec.context_limit) {
    fail("the model has learned only {} positions, so it cannot take a context of {} tokens",
         spec.context_limit, context);
  }
  const int threads = options.threads.value_or(std::min(machine.cores, limits::kThreads));
  return {.context = within("--context", context, 1, limits::kContext),
          .batch = within("--batch", options.batch.value_or(workload.batch), 1, limits::kBatch),
          .kv = kv_encoding(cache_for(options)),
          .threads = static_cast<int>(within("--threads", threads, 1, limits::kThreads)),
          .may_round = options.activations == Activations::automatic};
}

// Returns the devices that a map file names.
std::vector<DeviceName> choose_strategy(const std::string& name, const Reporter& reporter,
                                        Problem& problem) {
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

Problem without_offload(Problem problem) {
  problem.offload = false;
  return problem;
}

void lower_batch_to_fit(Problem& problem, Plan& plan) {
  for (Problem smaller : {without_offload(problem), problem}) {
    for (; smaller.sizing.batch > 0; smaller.sizing.batch /= 2) {
      if (!is_solvable(smaller)) continue;
      if (smaller.sizing.batch < problem.sizing.batch) {
        plan.notes.push_back(fmt::format("the batch is lowered from {} to {} to save memory",
                                         problem.sizing.batch, smaller.sizing.batch));
      }
      problem.sizing.batch = smaller.sizing.batch;
      return;
    }
  }
  problem.sizing.batch = 1;
}

// The longest context that avoids offload, else the longest that fits at all, else the shortest
// that is still of use, so that a shortfall is no larger than it must be.
int64_t default_context(const Problem& problem, int64_t least) {
  const int64_t usual = problem.sizing.context;
  const int64_t useful = std::min(kUsefulContext, problem.model->spec.context_limit / 32);
  least = std::min(usual, std::max(least, useful));
  for (Problem attempt : {without_offload(problem), problem}) {
    if (is_solvable(attempt)) return usual;
    // The last tokens of context are not worth a prefill that crawls.
    for (const int64_t least_chunk : {32, 1}) {
      attempt.least_chunk_tokens = least_chunk;
      if (const auto context = longest_context(attempt, least)) return *context;
    }
  }
  return least;
}

void note_disk_use(const Description& model, const Placement& placement,
                   const PlacementOptions& options, Plan& plan) {
  uint64_t spilled = 0;
  for (const ParameterId id : spilled_weights(model, placement.homes)) {
    spilled += model.parameters[id].bytes();
  }
  if (spilled > 0) {
    plan.notes.push_back(fmt::format(
        "{} of offloaded weights are converted into a temporary file; SHARDFIT_SPILL_DIR names its "
        "folder",
        format_size(spilled)));
  }
  const auto disk = options.max_memory.find(kDisk);
  if (disk == options.max_memory.end() || plan.offloaded_bytes <= disk->second) return;
  plan.notes.push_back(
      fmt::format("the budget for disk is ignored{}; --no-offload refuses the disk",
                  spilled > 0 ? "" : ", as weights stay in the model's own files"));
}

void note_idle_modules(const Description& model, Plan& plan) {
  uint64_t bytes = 0;
  for (const IdleModule& module : model.idle_modules) bytes += module.bytes;
  if (bytes == 0) return;
  plan.notes.push_back(fmt::format("only the text model is counted; {} of {} are not loaded",
                                   format_size(bytes), printable(join(plan.idle_modules, ", "))));
}

}  // namespace

Plan make_plan(const Description& model, const PlacementOptions& options, const Workload& workload,
               const Machine& machine, uint64_t program_bytes, const Reporter& reporter) {
  Hardware hardware;
  if (!options.hardware.empty()) {
    const Json document = Json::read(options.hardware, limits::kConfigBytes);
    hardware = Hardware(JsonField(document, options.hardware.string()));
  }
  Problem problem{.model = &model,
                  .hardware = &hardware,
                  .offload = options.offload,
                  .scoring = workload.scoring,
                  .for_transformers = workload.for_transformers,
                  .sizing = sizing_for(model.spec, options, workload, machine)};
  const std::vector<DeviceName> mapped = choose_strategy(options.device_map, reporter, problem);
  problem.devices = select_devices(options, machine, program_bytes, mapped);

  Plan plan;
  plan.activations = options.activations;
  plan.kv_cache = cache_for(options);
  const LoadSchemes schemes(options.quantize, options.quantize_head, options.group_size);
  if (schemes.blocks) plan.quantize = schemes.blocks->name;
  if (schemes.head) plan.quantize_head = schemes.head->name;
  plan.group_size = options.group_size;
  if (!options.batch && workload.batch > 1) lower_batch_to_fit(problem, plan);
  if (!options.context && !workload.context) {
    const int64_t usual =
        std::exchange(problem.sizing.context, default_context(problem, workload.least_context));
    if (problem.sizing.context < usual) {
      plan.notes.push_back(fmt::format(
          "the context is lowered from {} to {} tokens to save memory; --context sets it", usual,
          problem.sizing.context));
    }
  }
  if (const int64_t limit = model.spec.context_limit; problem.sizing.context > limit) {
    plan.notes.push_back(fmt::format("the context of {} tokens is past the model's limit of {}",
                                     problem.sizing.context, limit));
  }

  const std::optional<Placement> found =
      problem.for_transformers ? search_for_transformers(problem, plan.notes) : search(problem);
  const Placement placement = found ? *found : nearest_placement(problem);
  record_placement(model, placement, program_bytes, plan);
  plan.predicted_tokens_per_second =
      CostModel(model, hardware).decoded_tokens_per_second(placement);
  note_disk_use(model, placement, options, plan);
  note_idle_modules(model, plan);
  plan.fits = found.has_value();
  if (!plan.fits) plan.suggestions = suggest(problem, options, placement, workload.least_context);
  return plan;
}

DoesNotFitError::DoesNotFitError(const Plan& plan)
    : Error(fmt::format("the model does not fit: memory is {} short",
                        format_size(plan.shortfall_bytes))),
      plan_(std::make_shared<const Plan>(plan)) {}

}  // namespace shardfit
