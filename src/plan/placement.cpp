#include "plan/placement.h"

#include <algorithm>

#include "base/error.h"
#include "base/limits.h"
#include "model/passes/substitute.h"
#include "plan/memory/staging.h"

namespace shardfit {
namespace {

// Substitutes are loaded after the other weights, from a copy of the graph, and have their own ops.
uint64_t substitute_overhead_bytes(const Graph& model, const RuntimeConfig& config) {
  if (config.substitutes == Substitutes::none) return 0;
  return tensor_bookkeeping_bytes(model, config) +
         Staging(with_substitutes(model), config.threads).total_bytes;
}

// Returns the host memory that the runtime and the engine use outside every budget.
uint64_t bookkeeping_bytes(const Graph& model, const MemoryProfile& profile) {
  constexpr uint64_t kPerThread = 160 * kKiB;   // The part of a stack that kernels touch.
  constexpr uint64_t kPerVocabularyEntry = 16;  // A row of logits, and the sampler's scratch.
  constexpr uint64_t kPerToken = 32;            // Copies of the token's id, and its text.
  const RuntimeConfig& config = profile.config;
  return tensor_bookkeeping_bytes(model, config) + Staging(model, config.threads).total_bytes +
         kPerThread * config.threads + kPerVocabularyEntry * model.config.vocabulary +
         kPerToken * config.batch * config.context + profile.inputs.total() +
         substitute_overhead_bytes(model, config);
}

// Counts the tables that predict which experts to read from disk next.
uint64_t predictor_bytes(const Placement& placement, const MemoryProfile& profile) {
  uint64_t bytes = 0;
  for (size_t unit = 0; unit < placement.units.size(); ++unit) {
    const int64_t experts = profile.units[unit].experts;
    if (placement.units[unit].streamed) bytes += experts * (experts + 1);
  }
  return bytes;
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

std::vector<ArenaLayout> Placement::arena_layouts(const MemoryProfile& profile) const {
  std::vector<ArenaLayout> all;
  all.reserve(devices.size());
  for (const DeviceBudget& device : devices) all.emplace_back(device.name.kind);
  for (int unit = 0; unit <= profile.lm_head(); ++unit) {
    const UnitPlacement& where = units[unit];
    for (const int device : {where.device, where.storage_device, where.prefill_device}) {
      if (device != UnitPlacement::kSame) all[device].add(profile, unit, where, device);
    }
  }
  for (size_t i = 0; i < expert_caches.size(); ++i) all[i].grow_expert_cache(expert_caches[i]);
  return all;
}

void Placement::size_expert_caches(const MemoryProfile& profile) {
  expert_caches.clear();
  if (!profile.has_experts()) return;
  for (ArenaLayout& layout : arena_layouts(profile)) {
    const uint64_t budget = devices[expert_caches.size()].bytes;
    layout.grow_expert_cache(layout.expert_cache() + budget - std::min(budget, layout.total()));
    expert_caches.push_back(layout.expert_cache());
  }
}

bool Placement::uses_device(int device) const {
  return std::ranges::any_of(units, [&](UnitPlacement unit) { return unit.uses_device(device); });
}

bool Placement::uses_gpu() const {
  return std::ranges::any_of(units, [&](const UnitPlacement& unit_placement) {
    return !devices[unit_placement.device_for(Phase::prefill)].name.is_host();
  });
}

bool Placement::has_separate_prefill() const {
  return std::ranges::any_of(units, [](const UnitPlacement& unit_placement) {
    return unit_placement.prefill_device != UnitPlacement::kSame;
  });
}

bool Placement::uses_disk() const {
  return std::ranges::any_of(units, &UnitPlacement::streamed);
}

bool Placement::offloads() const {
  const auto is_gpu = [](const DeviceBudget& device) {
    return !device.name.is_host() && device.bytes > 0;
  };
  const auto is_on_host = [&](UnitPlacement unit) {
    return devices[unit.stored_on()].name.is_host();
  };
  return uses_disk() ||
         (std::ranges::any_of(devices, is_gpu) && std::ranges::any_of(units, is_on_host));
}

uint64_t Placement::offloaded_bytes(const MemoryProfile& profile) const {
  uint64_t bytes = 0;
  for (size_t unit = 0; unit < units.size(); ++unit) {
    if (units[unit].streamed) bytes += profile.units[unit].weights;
  }
  const bool counted_twice = profile.tied && units.front().streamed && units.back().streamed;
  return bytes - (counted_twice ? profile.units.front().weights : 0);
}

uint64_t Placement::direct_read_bytes(const MemoryProfile& profile) const {
  uint64_t resident = 0;
  for (const ArenaLayout& layout : arena_layouts(profile)) resident += layout.total();
  const uint64_t bytes =
      std::min(kMaxDirectReadBytes, std::min(resident, offloaded_bytes(profile)) / 32);
  return bytes < 4 * kMiB ? 0 : bytes;
}

KvEncoding kv_encoding(KvCache cache) {
  return cache == KvCache::f32      ? KvEncoding::f32
         : cache == KvCache::bits16 ? KvEncoding::bf16
                                    : KvEncoding::int8;
}

uint64_t tensor_bookkeeping_bytes(const Graph& model, const RuntimeConfig& config) {
  // Each tensor has a header entry and a parameter. Training also describes the tensors that it
  // saves.
  const uint64_t each = (config.training ? 4 : 2) * kKiB;
  uint64_t tensors = 0;
  for (const Parameter& parameter : model.parameters) {
    tensors += parameter.count() * std::max<uint64_t>(parameter.source().all_tensors().size(),
                                                      parameter.scheme ? 3 : 1);
  }
  // Each node is lowered to ops, of which its device keeps a copy. Training keeps no ops.
  const uint64_t per_node = config.training ? 0 : 6 * kKiB;
  uint64_t nodes = 0;
  for (const PlacementUnit& unit : model.units) nodes += unit.nodes.size();
  return each * tensors + per_node * nodes;
}

void record_placement(const Graph& model, const Placement& placement, uint64_t program_bytes,
                      Plan& plan) {
  const RuntimeConfig& config = placement.config;
  const MemoryProfile profile(model, config);
  record_runtime_config(config, plan);
  plan.threads = config.threads;
  plan.piece_bytes = config.piece_bytes;
  plan.least_prefill_tokens = config.least_prefill_tokens;
  plan.gpu_workspace_bytes = config.gpu_workspace;
  plan.trains = config.training.has_value();
  plan.recomputes = config.training && config.training->gradient_checkpointing;
  plan.offloaded_bytes = placement.offloaded_bytes(profile);
  plan.host_overhead_bytes =
      program_bytes + bookkeeping_bytes(model, profile) + placement.direct_read_bytes(profile) +
      predictor_bytes(placement, profile) + gpus_started(placement) * kHostBytesPerGpu;
  plan.predicted_peak_rss_bytes = plan.host_overhead_bytes;
  plan.shortfall_bytes = 0;

  plan.devices.clear();
  const std::vector<ArenaLayout> layouts = placement.arena_layouts(profile);
  for (size_t i = 0; i < layouts.size(); ++i) {
    const DeviceBudget& budget = placement.devices[i];
    const ArenaLayout& layout = layouts[i];
    const uint64_t weights = layout.weights + layout.substitutes + layout.trained_weights;
    plan.devices.push_back({budget.name.text(), budget.bytes, budget.source, weights, layout.kv,
                            layout.total() - weights - layout.kv, budget.driver_reserve,
                            layout.expert_cache(), layout.optimizer_state - layout.trained_weights,
                            layout.saved_activations});
    if (budget.name.is_host()) plan.predicted_peak_rss_bytes += layout.total();
    plan.shortfall_bytes += layout.total() - std::min(layout.total(), budget.bytes);
  }
  plan.fits = plan.shortfall_bytes == 0;

  plan.placements = module_placements(model, placement.units, placement.devices);
  plan.idle_modules.clear();
  for (const UnusedModule& module : model.unused_modules) {
    if (!module.is_skipped) plan.idle_modules.push_back(module.name);
  }
}

void record_runtime_config(const RuntimeConfig& config, Plan& plan) {
  plan.context = config.context;
  plan.batch = config.batch;
  plan.chunk_tokens = config.chunk_tokens;
  plan.logit_rows = config.logit_rows;
  plan.kv_tokens = config.pages() * kPageTokens;
  plan.prompt_snapshots = config.prompt_snapshots;
  plan.max_draft_tokens = config.max_draft_tokens;
  plan.substitutes = config.substitutes;
}

RuntimeConfig runtime_config_of(const Plan& plan, const ModelConfig& model_config) {
  check_in_range("the plan's context", plan.context, 1,
                 model_config.learned_positions ? model_config.context_limit : limits::kContext);
  check_in_range("the plan's batch", plan.batch, 1, limits::kBatch);
  check_in_range("the plan's threads", plan.threads, 1, limits::kThreads);
  check_in_range("the plan's chunk_tokens", plan.chunk_tokens, 1, limits::kChunkTokens);
  check_in_range("the plan's logit_rows", plan.logit_rows, 1, plan.chunk_tokens);
  check_in_range("the plan's kv_tokens", plan.kv_tokens, 0, kMaxKvTokens);
  check_in_range("the plan's max_draft_tokens", plan.max_draft_tokens, 0, kMaxDraftTokens);
  if (const auto& speculation = plan.speculation) {
    if (speculation->method == DraftMethod::substitute && plan.substitutes == Substitutes::none)
      fail("the plan drafts with substitutes, but has none");
    if (speculation->method == DraftMethod::draft_model &&
        (!speculation->draft_plan || plan.draft_model.empty()))
      fail("the plan drafts with a draft model, but has none");
    if (speculation->method == DraftMethod::mtp && !speculation->draft_plan)
      fail("the plan drafts with an MTP head, but does not place it");
  }
  return {plan.context,
          plan.batch,
          kv_encoding(plan.kv_cache),
          plan.threads,
          plan.chunk_tokens,
          plan.logit_rows,
          plan.piece_bytes,
          plan.activations == Activations::automatic,
          plan.least_prefill_tokens,
          plan.gpu_workspace_bytes,
          std::nullopt,
          plan.kv_tokens,
          plan.prompt_snapshots,
          plan.max_draft_tokens,
          plan.substitutes};
}

DeviceBudget budget_of(const DevicePlan& device) {
  return {DeviceName::parse(device.name, "the plan"), device.budget_bytes, device.budget_source,
          device.driver_reserve_bytes};
}

Placement placement_of(const Plan& plan, const Graph& model) {
  Placement placement{runtime_config_of(plan, model.config)};
  for (const DevicePlan& device : plan.devices) {
    placement.devices.push_back(budget_of(device));
    placement.expert_caches.push_back(device.expert_cache_bytes);
  }
  placement.units = read_assignment(model, plan.placements, placement.devices);
  return placement;
}

}  // namespace shardfit
