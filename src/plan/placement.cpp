#include "plan/placement.h"

#include <algorithm>

#include "base/error.h"
#include "base/limits.h"
#include "plan/modules.h"
#include "plan/staging.h"

namespace shardfit {
namespace {

uint64_t offloaded_bytes(const Footprint& footprint, const Assignment& homes) {
  uint64_t bytes = 0;
  for (size_t unit = 0; unit < homes.size(); ++unit) {
    if (homes[unit].streamed) bytes += footprint.units[unit].weights;
  }
  const bool counted_twice = footprint.tied && homes.front().streamed && homes.back().streamed;
  return bytes - (counted_twice ? footprint.units.front().weights : 0);
}

// Returns the host memory that the runtime and the engine use outside every budget.
uint64_t bookkeeping_bytes(const Graph& model, const Footprint& footprint) {
  constexpr uint64_t kPerThread = 96 * kKiB;    // The part of a stack that kernels touch.
  constexpr uint64_t kPerVocabularyEntry = 16;  // A row of logits, and the sampler's scratch.
  constexpr uint64_t kPerToken = 32;            // Copies of the token's id, and its text.
  const Sizing& sizing = footprint.sizing;
  return tensor_bookkeeping_bytes(model, sizing) + Staging(model, sizing.threads).total_bytes +
         kPerThread * sizing.threads + kPerVocabularyEntry * model.config.vocabulary +
         kPerToken * sizing.batch * sizing.context + footprint.inputs.total();
}

// Counts the GPUs with a CUDA context. Measuring a GPU's memory creates a context too.
uint64_t gpus_started(const Placement& placement) {
  uint64_t count = 0;
  for (int i = 0; i < std::ssize(placement.devices); ++i) {
    const DeviceBudget& device = placement.devices[i];
    if (!device.name.is_host() && (device.driver_reserve > 0 || placement.uses_device(i))) ++count;
  }
  return count;
}

}  // namespace

std::vector<DeviceUse> Placement::uses(const Footprint& footprint) const {
  std::vector<DeviceUse> all;
  all.reserve(devices.size());
  for (const DeviceBudget& device : devices) all.emplace_back(device.name.kind);
  for (int unit = 0; unit <= footprint.head(); ++unit) {
    const Home& home = homes[unit];
    for (const int device : {home.device, home.lender, home.prefill}) {
      if (device != Home::kSame) all[device].add(footprint, unit, home, device);
    }
  }
  for (size_t i = 0; i < expert_caches.size(); ++i) all[i].grow_expert_cache(expert_caches[i]);
  return all;
}

void Placement::size_expert_caches(const Footprint& footprint) {
  expert_caches.clear();
  if (!footprint.has_experts()) return;
  for (DeviceUse& use : uses(footprint)) {
    const uint64_t budget = devices[expert_caches.size()].bytes;
    use.grow_expert_cache(use.expert_cache() + budget - std::min(budget, use.total()));
    expert_caches.push_back(use.expert_cache());
  }
}

bool Placement::uses_device(int device) const {
  return std::ranges::any_of(homes, [&](const Home& home) { return home.uses(device); });
}

bool Placement::uses_gpu() const {
  return std::ranges::any_of(homes, [&](const Home& home) {
    return !devices[home.runner(Phase::prefill)].name.is_host();
  });
}

bool Placement::has_two_routes() const {
  return std::ranges::any_of(homes, [](const Home& home) { return home.prefill != Home::kSame; });
}

bool Placement::uses_disk() const {
  return std::ranges::any_of(homes, &Home::streamed);
}

bool Placement::offloads() const {
  const auto is_host = [](const DeviceBudget& device) { return device.name.is_host(); };
  const auto is_gpu = [&](const DeviceBudget& device) {
    return !is_host(device) && device.bytes > 0;
  };
  return uses_disk() ||
         (std::ranges::any_of(devices, is_gpu) &&
          std::ranges::any_of(homes, [&](Home home) { return is_host(devices[home.store()]); }));
}

KvEncoding kv_encoding(KvCache cache) {
  return cache == KvCache::f32      ? KvEncoding::f32
         : cache == KvCache::bits16 ? KvEncoding::bf16
                                    : KvEncoding::int8;
}

uint64_t tensor_bookkeeping_bytes(const Graph& model, const Sizing& sizing) {
  // Each tensor has a header entry, nodes and operations. Training also describes the tensors that
  // it saves.
  const uint64_t each = (sizing.training ? 4 : 2) * kKiB;
  uint64_t tensors = 0;
  for (const Parameter& parameter : model.parameters) {
    tensors += parameter.count() * std::max<uint64_t>(parameter.source().all_tensors().size(),
                                                      parameter.scheme ? 3 : 1);
  }
  return each * tensors;
}

void record_placement(const Graph& model, const Placement& placement, uint64_t program_bytes,
                      Plan& plan) {
  const Sizing& sizing = placement.sizing;
  const Footprint footprint(model, sizing);
  plan.context = sizing.context;
  plan.batch = sizing.batch;
  plan.threads = sizing.threads;
  plan.chunk_tokens = sizing.chunk_tokens;
  plan.logit_rows = sizing.logit_rows;
  plan.piece_bytes = sizing.piece_bytes;
  plan.least_prefill_tokens = sizing.least_prefill_tokens;
  plan.gpu_workspace_bytes = sizing.gpu_workspace;
  plan.trains = sizing.training.has_value();
  plan.recomputes = sizing.training && sizing.training->recomputes;
  plan.offloaded_bytes = offloaded_bytes(footprint, placement.homes);
  plan.host_overhead_bytes = program_bytes + bookkeeping_bytes(model, footprint) +
                             gpus_started(placement) * kHostBytesPerGpu;
  plan.predicted_peak_rss_bytes = plan.host_overhead_bytes;
  plan.shortfall_bytes = 0;

  plan.devices.clear();
  const std::vector<DeviceUse> uses = placement.uses(footprint);
  for (size_t i = 0; i < uses.size(); ++i) {
    const DeviceBudget& budget = placement.devices[i];
    const DeviceUse& use = uses[i];
    const uint64_t weights = use.weights + use.trained_weights;
    plan.devices.push_back({budget.name.text(), budget.bytes, budget.source, weights, use.kv,
                            use.total() - weights - use.kv, budget.driver_reserve,
                            use.expert_cache(), use.learned - use.trained_weights, use.kept});
    if (budget.name.is_host()) plan.predicted_peak_rss_bytes += use.total();
    plan.shortfall_bytes += use.total() - std::min(use.total(), budget.bytes);
  }
  plan.fits = plan.shortfall_bytes == 0;

  plan.placements = list_modules(model, placement.homes, placement.devices);
  plan.idle_modules.clear();
  for (const UnusedModule& module : model.unused_modules) {
    if (!module.is_skipped) plan.idle_modules.push_back(module.name);
  }
}

Sizing sizing_of(const Plan& plan, const ModelConfig& spec) {
  check_in_range("the plan's context", plan.context, 1,
                 spec.learned_positions ? spec.context_limit : limits::kContext);
  check_in_range("the plan's batch", plan.batch, 1, limits::kBatch);
  check_in_range("the plan's threads", plan.threads, 1, limits::kThreads);
  check_in_range("the plan's chunk_tokens", plan.chunk_tokens, 1, limits::kChunkTokens);
  check_in_range("the plan's logit_rows", plan.logit_rows, 1, plan.chunk_tokens);
  return {plan.context,
          plan.batch,
          kv_encoding(plan.kv_cache),
          plan.threads,
          plan.chunk_tokens,
          plan.logit_rows,
          plan.piece_bytes,
          plan.activations == Activations::automatic,
          plan.least_prefill_tokens,
          plan.gpu_workspace_bytes};
}

DeviceBudget budget_of(const DevicePlan& device) {
  return {DeviceName::parse(device.name, "the plan"), device.budget_bytes, device.budget_source,
          device.driver_reserve_bytes};
}

Placement placement_of(const Plan& plan, const Graph& model) {
  Placement placement{sizing_of(plan, model.config)};
  for (const DevicePlan& device : plan.devices) {
    placement.devices.push_back(budget_of(device));
    placement.expert_caches.push_back(device.expert_cache_bytes);
  }
  placement.homes = read_homes(model, plan.placements, placement.devices);
  return placement;
}

}  // namespace shardfit
