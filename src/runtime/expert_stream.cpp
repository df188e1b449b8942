#include "runtime/expert_stream.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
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

ExpertStream::ExpertStream(const Graph& model, const Placement& placement,
                           const MemoryProfile& profile, DeviceSet& devices, WeightStore& weights,
                           Reporter reporter)
    : model_(model),
      devices_(devices),
      weights_(weights),
      threads_(placement.config.threads),
      reporter_(std::move(reporter)) {
  int64_t total = 0;
  int64_t max_experts = 0;
  int64_t max_top_k = 0;
  for (int unit = 0; unit <= model.lm_head(); ++unit) {
    const UnitPlacement& placed = placement.units[unit];
    const int64_t experts = profile.units[unit].experts;
    if (experts == 0 || placed.stored_on() == placed.device_for(Phase::prefill)) continue;
    const Node& node = model.units[unit].nodes.front();
    layers_[unit] = {&node, placed.stored_on(), std::exchange(total, total + experts), experts};
    max_experts = std::max(max_experts, experts);
    max_top_k = std::max(max_top_k, top_k_of(model, node));
  }
  if (layers_.empty()) return;
  no_slots_.assign(max_experts, ExpertCache::kNone);
  prepared_.resize(total);
  routed_experts_.reserve(placement.config.chunk_tokens * max_top_k);
  is_routed_.reserve(max_experts);
  missing_.reserve(max_experts);

  for (const int device : devices.used()) {
    const Arena& arena = devices.arena(device);
    if (arena.expert_cache.bytes == 0) continue;
    const auto slots = static_cast<int64_t>(arena.expert_cache.bytes / arena.expert_slot_bytes);
    device_states_.emplace(
        device, DeviceState{{total, slots}, std::vector<Event>(slots), no_slots_, no_slots_});
  }
}

void ExpertStream::run(const LayerCall& call, const Operand& routed_experts, Program& program,
                       const Launch& launch) {
  const Layer& layer = layers_.at(call.unit);
  DeviceState& state = device_states_.at(call.device);
  Device& device = devices_[call.device];
  const Arena& arena = devices_.arena(call.device);
  read_routing(call, routed_experts, launch);

  bool any_cached = false;
  missing_.clear();
  for (int32_t expert = 0; expert < layer.experts; ++expert) {
    int32_t& slot = state.cached_slots[expert];
    slot =
        is_routed_[expert] ? state.cache.slot_of(layer.first_expert + expert) : ExpertCache::kNone;
    any_cached |= slot != ExpertCache::kNone;
    if (is_routed_[expert] && slot == ExpertCache::kNone) missing_.push_back(expert);
  }
  if (any_cached) {
    upload_slots(device, state.cached_slots, arena, {0, layer.experts});
    device.run(program, launch);
    const Event done = device.record(Queue::compute);
    for (const int32_t slot : std::span(state.cached_slots).first(layer.experts)) {
      if (slot != ExpertCache::kNone) state.slots_freed[slot] = done;
    }
  }

  const auto run_alone = [&](int32_t expert, int32_t slot) {
    state.fetched_slots[expert] = slot;
    upload_slots(device, no_slots_, arena, {0, layer.experts});
    upload_slots(device, state.fetched_slots, arena, {expert, expert + 1});
    device.run(program, launch);
  };
  for_each(call, missing_, std::cref(run_alone));  // A reference needs no allocation.
}

void ExpertStream::read_routing(const LayerCall& call, const Operand& routed_experts,
                                const Launch& launch) {
  const Layer& layer = layers_.at(call.unit);
  const int64_t top_k = top_k_of(model_, *layer.node);
  routed_experts_.resize(launch.count(routed_experts.rows) * top_k);
  devices_.download(call.device, routed_experts.region, std::span(routed_experts_));
  if (!is_valid_routing(routed_experts_, top_k, layer.experts)) {
    const std::string name = devices_.name(call.device).text();
    throw_fault_error(
        fmt::format("{} gave invalid MoE routing for {}", name, model_.units[call.unit].module),
        {miscompute(name)});
  }
  ExpertCache& cache = device_states_.at(call.device).cache;
  is_routed_.assign(layer.experts, false);
  for (const RoutedExpert& routed : routed_experts_) {
    if (is_remote(routed)) continue;
    const auto expert = static_cast<int64_t>(routed.expert);
    is_routed_[expert] = true;
    cache.count_use(layer.first_expert + expert);
  }
}

void ExpertStream::for_each(const LayerCall& call, std::span<const int32_t> experts,
                            const UseExpert& use) {
  const Layer& layer = layers_.at(call.unit);
  DeviceState& state = device_states_.at(call.device);
  const auto slot_of = [&](int32_t expert) {
    return state.cache.slot_of(layer.first_expert + expert);
  };
  const Arena& arena = devices_.arena(call.device);
  const size_t lookahead = 1 + call.read_ahead.distance() / arena.expert_slot_bytes;
  size_t advised = layer.storage_device == UnitPlacement::kOnDisk ? 0 : experts.size();
  int32_t busy_slot = ExpertCache::kNone;
  for (size_t i = 0; i < experts.size(); ++i) {
    for (; advised < std::min(i + lookahead + 1, experts.size()); ++advised) {
      if (slot_of(experts[advised]) != ExpertCache::kNone) continue;
      prepare(layer, experts[advised]);
      for_each_range(layer, experts[advised], [&](const StoredRange& from, uint64_t /*offset*/) {
        call.read_ahead.advise(from);
      });
    }
    int32_t slot = slot_of(experts[i]);
    if (slot == ExpertCache::kNone) slot = fetch(call, experts[i], busy_slot);
    use(experts[i], slot);
    state.slots_freed[slot] = devices_[call.device].record(Queue::compute);
    // A device with two ring slots can copy while it computes.
    if (arena.stream_slots.size() > 1) busy_slot = slot;
  }
}

// Calls `visit(from, offset in a cache slot)` for each stored range of the expert. If the expert is
// stored on a device, the ranges refer to that device's arena.
template <typename Visit>
void ExpertStream::for_each_range(const Layer& layer, int64_t expert, const Visit& visit) const {
  for (const ParameterId id : layer.node->parameters) {
    const Parameter& parameter = model_.parameters[id];
    const uint64_t offset = offset_in_slot(model_, *layer.node, id);
    if (layer.storage_device != UnitPlacement::kOnDisk) {
      const uint64_t first = devices_.arena(layer.storage_device).weights.at(id).offset;
      visit({0, first + expert * stride_of(parameter), parameter.matrix.bytes()}, offset);
      continue;
    }
    for (const Plane plane : kPlanes) {
      if (parameter.matrix.bytes(plane) == 0) continue;
      visit(weights_.find(id, plane, expert), offset + parameter.matrix.offset(plane));
    }
  }
}

// A converted expert must be in the spill file before any read of it starts.
void ExpertStream::prepare(const Layer& layer, int32_t expert) {
  if (prepared_[layer.first_expert + expert]) return;
  if (!loader_) loader_.emplace(model_, threads_, weights_, reporter_);
  loader_->prepare_expert(layer.node->parameters, expert);
  prepared_[layer.first_expert + expert] = true;
}

// Returns the cache slot that the expert is copied to, which is not `busy_slot`.
int32_t ExpertStream::fetch(const LayerCall& call, int32_t expert, int32_t busy_slot) {
  const Layer& layer = layers_.at(call.unit);
  DeviceState& state = device_states_.at(call.device);
  Device& device = devices_[call.device];
  const Arena& arena = devices_.arena(call.device);
  const int32_t slot = state.cache.admit(layer.first_expert + expert, busy_slot);
  device.await(Queue::copy, state.slots_freed[slot]);
  for_each_range(layer, expert, [&](const StoredRange& from, uint64_t offset) {
    weights_.fetch(layer.storage_device, from, call.device,
                   arena.expert_cache.part(slot * arena.expert_slot_bytes + offset, from.bytes));
  });
  device.await(Queue::compute, device.record(Queue::copy));
  return slot;
}

}  // namespace shardfit
