#include "runtime/expert_stream.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "device/blocking.h"
#include "device/local_index.h"

namespace shardfit {
namespace {

void upload_slots(Device& device, std::span<const int32_t> slots, const Arena& arena, Range range) {
  const auto bytes = std::as_bytes(slots.subspan(range.begin, range.size()));
  device.upload(bytes, arena.expert_slots.part(range.begin * sizeof(int32_t), bytes.size()));
}

}  // namespace

bool is_valid_routing(std::span<const RoutedExpert> routed_experts, int64_t top_k,
                      int64_t experts) {
  for (int64_t i = 0; i < std::ssize(routed_experts); ++i) {
    const float expert = routed_experts[i].expert;
    if (is_remote(routed_experts[i])) continue;
    const auto earlier = routed_experts.subspan(i - i % top_k, i % top_k);
    if (!(expert >= 0 && expert < static_cast<float>(experts)) || expert != std::floor(expert) ||
        std::ranges::count(earlier, expert, &RoutedExpert::expert) > 0) {
      return false;
    }
  }
  return true;
}

uint64_t offset_in_slot(const Graph& model, const Node& moe_node, ParameterId id) {
  uint64_t offset = 0;
  for (const ParameterId before : moe_node.parameters) {
    if (before == id) break;
    offset += stride_of(model.parameters[before]);
  }
  return offset;
}

ExpertStream::ExpertStream(const Graph& model, const Placement& placement, WeightFiles& files,
                           std::span<const std::unique_ptr<Device>> devices,
                           std::span<const Arena> arenas, CheckedCopier& copier,
                           const Reporter& reporter)
    : model_(model), files_(files), devices_(devices), arenas_(arenas), copier_(copier) {
  int64_t total = 0;
  int64_t max_experts = 0;
  int64_t max_top_k = 0;
  for (int unit = 0; unit <= model.lm_head(); ++unit) {
    const UnitPlacement& unit_placement = placement.units[unit];
    if (!model.units[unit].is_experts() ||
        unit_placement.stored_on() == unit_placement.device_for(Phase::prefill))
      continue;
    const Node& node = model.units[unit].nodes.front();
    const int64_t experts = expert_count(model, model.units[unit]);
    layers_[unit] = {&node, unit_placement.stored_on(), std::exchange(total, total + experts),
                     experts};
    max_experts = std::max(max_experts, experts);
    max_top_k = std::max(max_top_k, top_k_of(model, node));
    if (unit_placement.streamed && !loader_) {
      loader_.emplace(model, placement.config.threads, files, reporter);
    }
  }
  if (layers_.empty()) return;

  no_slots_.assign(max_experts, ExpertCache::kNone);
  prepared_.resize(total);
  routed_experts_.reserve(placement.config.chunk_tokens * max_top_k);
  is_routed_.reserve(max_experts);
  missing_.reserve(max_experts);
  const std::vector<ArenaLayout> layouts =
      placement.arena_layouts(MemoryProfile(model, placement.config));
  for (int device = 0; device < std::ssize(layouts); ++device) {
    const int64_t slots = layouts[device].expert_slots;
    if (slots == 0) continue;
    device_states_.emplace(device, DeviceState{{total, slots},
                                               std::vector<Event>(slots),
                                               no_slots_,
                                               no_slots_,
                                               layouts[device].ring_slots() > 1});
  }
}

void ExpertStream::run(const LayerCall& call) {
  const Layer& layer = layers_.at(call.unit);
  DeviceState& state = device_states_.at(call.device);
  read_routing(call, layer, state.cache);
  run_cached(call, layer, state);
  run_missing(call, layer, state);
}

void ExpertStream::read_routing(const LayerCall& call, const Layer& layer, ExpertCache& cache) {
  routed_experts_.resize(call.launch.count(call.routed_experts.rows) *
                         top_k_of(model_, *layer.node));
  download_sync(*devices_[call.device], call.routed_experts.region, std::span(routed_experts_));

  if (!is_valid_routing(routed_experts_, top_k_of(model_, *layer.node), layer.experts)) {
    const std::string name = copier_.name(call.device).text();
    throw_fault_error(fmt::format("{} has made an impossible choice among {}", name,
                                  model_.units[call.unit].module),
                      {miscompute(name)});
  }
  is_routed_.assign(layer.experts, false);
  for (const RoutedExpert& routed : routed_experts_) {
    if (is_remote(routed)) continue;
    const auto expert = static_cast<int64_t>(routed.expert);
    is_routed_[expert] = true;
    cache.count_use(layer.first_expert + expert);
  }
}

void ExpertStream::run_cached(const LayerCall& call, const Layer& layer, DeviceState& state) {
  bool any = false;
  missing_.clear();
  for (int32_t expert = 0; expert < layer.experts; ++expert) {
    int32_t& slot = state.cached_slots[expert];
    slot =
        is_routed_[expert] ? state.cache.slot_of(layer.first_expert + expert) : ExpertCache::kNone;
    any |= slot != ExpertCache::kNone;
    if (is_routed_[expert] && slot == ExpertCache::kNone) missing_.push_back(expert);
  }
  if (!any) return;

  Device& device = *devices_[call.device];
  upload_slots(device, state.cached_slots, arenas_[call.device], {0, layer.experts});
  device.run(call.program, call.launch);
  const Event done = device.record(Queue::compute);
  for (const int32_t slot : std::span(state.cached_slots).first(layer.experts)) {
    if (slot != ExpertCache::kNone) state.slots_freed[slot] = done;
  }
}

// Runs one expert at a time. A GPU then computes while the next expert is copied, and a CPU finds
// each expert still in its hardware cache.
void ExpertStream::run_missing(const LayerCall& call, const Layer& layer, DeviceState& state) {
  Device& device = *devices_[call.device];
  const Arena& arena = arenas_[call.device];
  const size_t lookahead = 1 + ReadAhead::kDistance / arena.expert_slot_bytes;
  size_t advised = layer.storage_device == UnitPlacement::kOnDisk ? 0 : missing_.size();
  int32_t busy_slot = ExpertCache::kNone;
  for (size_t i = 0; i < missing_.size(); ++i) {
    for (; advised < std::min(i + lookahead + 1, missing_.size()); ++advised) {
      for_each_range(layer, missing_[advised], [&](const StoredRange& from, uint64_t /*offset*/) {
        call.read_ahead.advise(from);
      });
    }
    const int32_t expert = missing_[i];
    prepare(layer, expert);
    const int32_t slot = state.cache.admit(layer.first_expert + expert, busy_slot);
    device.await(Queue::copy, state.slots_freed[slot]);
    fetch(call, layer, expert, slot);
    device.await(Queue::compute, device.record(Queue::copy));

    state.fetched_slots[expert] = slot;
    upload_slots(device, no_slots_, arena, {0, layer.experts});
    upload_slots(device, state.fetched_slots, arena, {expert, expert + 1});
    device.run(call.program, call.launch);
    state.slots_freed[slot] = device.record(Queue::compute);
    if (state.overlaps_copies) busy_slot = slot;
  }
}

void ExpertStream::prepare(const Layer& layer, int64_t expert) {
  if (!loader_ || layer.storage_device != UnitPlacement::kOnDisk ||
      prepared_[layer.first_expert + expert])
    return;
  loader_->prepare_expert(layer.node->parameters, expert);
  prepared_[layer.first_expert + expert] = true;
}

// Calls `visit(from, offset in a cache slot)` for each stored range of the expert. If the expert is
// stored on a device, the ranges refer to that device's arena.
template <typename Visit>
void ExpertStream::for_each_range(const Layer& layer, int64_t expert, const Visit& visit) const {
  for (const ParameterId id : layer.node->parameters) {
    const Parameter& parameter = model_.parameters[id];
    const uint64_t offset = offset_in_slot(model_, *layer.node, id);
    if (layer.storage_device != UnitPlacement::kOnDisk) {
      const uint64_t first = arenas_[layer.storage_device].weights.at(id).offset;
      visit({0, first + expert * stride_of(parameter), parameter.matrix.bytes()}, offset);
      continue;
    }
    for (const Plane plane : kPlanes) {
      if (parameter.matrix.bytes(plane) == 0) continue;
      visit(files_.find(id, plane, expert), offset + parameter.matrix.offset(plane));
    }
  }
}

void ExpertStream::fetch(const LayerCall& call, const Layer& layer, int64_t expert, int32_t slot) {
  Device& device = *devices_[call.device];
  const Arena& arena = arenas_[call.device];
  for_each_range(layer, expert, [&](const StoredRange& from, uint64_t offset) {
    const Region to = arena.expert_cache.part(slot * arena.expert_slot_bytes + offset, from.bytes);
    if (layer.storage_device == UnitPlacement::kOnDisk) {
      disk_bytes_ += from.bytes;
      return device.read(files_.files()[from.shard], from.offset, to);
    }
    copier_.stream_weights({layer.storage_device, call.device},
                           arenas_[layer.storage_device].all.part(from.offset, from.bytes), to);
  });
}

}  // namespace shardfit
