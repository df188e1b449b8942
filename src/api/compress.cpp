#include "compress/compress.h"

#include <algorithm>

#include "api/files_state.h"
#include "api/machine.h"
#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"
#include "base/topology.h"
#include "compress/inspect.h"
#include "plan/devices.h"

namespace shardfit {
namespace {

std::shared_ptr<hub::Source> shared_source(const std::shared_ptr<ModelFiles::State>& state) {
  return {state, &state->source()};
}

int thread_count(std::optional<int> threads) {
  const int usual = std::min(usable_cores(), limits::kThreads);
  return static_cast<int>(within("--threads", threads.value_or(usual), 1, limits::kThreads));
}

/// The encoders run on the host, whatever the devices. A budget for a GPU alone leaves it open.
DeviceBudget host_budget(const PlacementOptions& placement) {
  Machine machine = observe_machine({});
  machine.usable_gpus = Machine().usable_gpus;  // Not worth starting the driver for.
  std::vector<DeviceBudget> hosts = select_devices(placement, machine, 0);
  std::erase_if(hosts, [](const DeviceBudget& device) { return !device.name.is_host(); });
  if (hosts.empty()) return {{DeviceKind::cpu}, machine.memory.bytes, machine.memory.source};
  DeviceBudget all{{DeviceKind::cpu}, 0, hosts.front().source};
  for (const DeviceBudget& host : hosts) all.bytes += host.bytes;
  return all;
}

/// The flags that quantize while loading mean the same here.
CompressOptions merged(CompressOptions options, const PlacementOptions& placement) {
  if (options.scheme.empty()) options.scheme = placement.quantize;
  if (!placement.quantize.empty() &&
      ascii_lower(options.scheme) != ascii_lower(placement.quantize)) {
    fail("--scheme and --quantize name different schemes; give only --scheme");
  }
  if (options.quantize_head.empty()) options.quantize_head = placement.quantize_head;
  if (!options.group_size) options.group_size = placement.group_size;
  return options;
}

void warn_of_idle_flags(const PlacementOptions& placement, const Reporter& reporter) {
  const std::pair<const char*, bool> flags[] = {
      {"--activations", placement.activations != Activations::automatic},
      {"--batch", placement.batch.has_value()},
      {"--context", placement.context.has_value()},
      {"--device-map", placement.device_map != "auto"},
      {"--hardware", !placement.hardware.empty()},
      {"--kv-cache", placement.kv_cache.has_value()},
      {"--pp", placement.pp != 1},
      {"--tp", placement.tp != 1},
      {"--tp-plan", placement.tp_plan != "auto"}};
  for (const auto& [flag, given] : flags) {
    if (given) reporter.warn(fmt::format("{} has no effect on what compress writes", flag));
  }
}

Plan shortfall(const std::string& model, const DeviceBudget& budget, uint64_t needed) {
  Plan plan;
  plan.model = model;
  plan.fits = false;
  plan.devices = {{.name = budget.name.text(),
                   .budget_bytes = budget.bytes,
                   .budget_source = budget.source,
                   .scratch_bytes = needed}};
  plan.shortfall_bytes = needed - budget.bytes;
  plan.suggestions = {{{"--devices", "cpu", "--max-memory", fmt::format("cpu={}", needed)},
                       "one thread needs that much"}};
  return plan;
}

}  // namespace

Inspection ModelFiles::inspect(std::optional<int> threads) const {
  const int count = thread_count(threads);
  const Reporter& reporter = state_->reporter();
  return inspect_model(AnyModel(shared_source(state_), reporter), count, reporter);
}

CompressReport ModelFiles::compress(const CompressOptions& options,
                                    const PlacementOptions& placement) const {
  const auto wanted = static_cast<uint64_t>(thread_count(placement.threads));
  const DeviceBudget budget = host_budget(placement);
  warn_of_idle_flags(placement, state_->reporter());
  const auto allow_threads = [&](uint64_t thread_bytes) {
    if (thread_bytes > budget.bytes) {
      throw DoesNotFitError(shortfall(state_->name(), budget, thread_bytes));
    }
    return static_cast<int>(std::min(wanted, budget.bytes / thread_bytes));
  };
  return compress_model(shared_source(state_), merged(options, placement), allow_threads,
                        state_->reporter());
}

}  // namespace shardfit
