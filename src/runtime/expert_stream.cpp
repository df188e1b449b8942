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
    Layer layer{&node, placed.stored_on(), std::exchange(total, total + experts), experts};
    if (placed.streamed && !layers_.empty() && placement.units[layers_.rbegin()->first].streamed)
      layer.predictor.emplace(layers_.rbegin()->second.experts, experts);
    layers_[unit] = std::move(layer);
    max_experts = std::max(max_experts, experts);
    max_top_k = std::max(max_top_k, top_k_of(model, node));
  }
  if (layers_.empty()) return;
  no_slots_.assign(max_experts, ExpertCache::kNone);
  prepared_.resize(total);
  routed_experts_.reserve(placement.config.chunk_tokens * max_top_k);
  is_routed_.reserve(max_experts);
  missing_.reserve(max_experts);
  prefetched_.reserve(max_experts);
  for (Routing* routing : {&routing_, &previous_routing_}) {
    routing->experts.reserve(routed_experts_.capacity());
    routing->starts.reserve(placement.config.chunk_tokens + 1);
  }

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
  learn_routing();

  const auto is_missing = [&](int32_t expert) {
    return is_routed_[expert] &&
           state.cache.slot_of(layer.first_expert + expert) == ExpertCache::kNone;
  };
  // Reads arrive in the order of their requests, so the prefetched experts go first.
  missing_.clear();
  if (std::exchange(prefetched_unit_, -1) == call.unit) {
    std::ranges::copy_if(prefetched_, std::back_inserter(missing_), is_missing);
  }
  size_t advised = missing_.size();
  bool any_cached = false;
  for (int32_t expert = 0; expert < layer.experts; ++expert) {
    int32_t& slot = state.cached_slots[expert];
    slot =
        is_routed_[expert] ? state.cache.slot_of(layer.first_expert + expert) : ExpertCache::kNone;
    any_cached |= slot != ExpertCache::kNone;
    if (is_missing(expert) && std::ranges::count(std::span(missing_).first(advised), expert) == 0)
      missing_.push_back(expert);
  }
  advised = advise(call, missing_, advised, 0);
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
  use_in_turn(call, missing_, advised, std::cref(run_alone));  // A reference needs no allocation.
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
  std::swap(routing_, previous_routing_);
  routing_.unit = call.unit;
  routing_.experts.clear();
  routing_.starts.clear();
  for (int64_t i = 0; i < std::ssize(routed_experts_); ++i) {
    if (i % top_k == 0) routing_.starts.push_back(routing_.experts.size());
    if (is_remote(routed_experts_[i])) continue;
    const auto expert = static_cast<int32_t>(routed_experts_[i].expert);
    routing_.experts.push_back(expert);
    is_routed_[expert] = true;
    cache.count_use(layer.first_expert + expert);
  }
  routing_.starts.push_back(routing_.experts.size());
}

// The last layer runs only the tokens that want logits, so its rows may not match.
void ExpertStream::learn_routing() {
  const auto layer = layers_.find(routing_.unit);
  std::optional<ExpertPredictor>& predictor = layer->second.predictor;
  if (!predictor || std::prev(layer)->first != previous_routing_.unit ||
      routing_.tokens() != previous_routing_.tokens())
    return;
  for (int64_t token = 0; token < routing_.tokens(); ++token)
    predictor->learn(previous_routing_.of(token), routing_.of(token));
}

// A larger call uses so many experts that the disk is never idle.
void ExpertStream::prefetch_next_layer(const LayerCall& call) {
  const auto next = layers_.upper_bound(call.unit);
  if (routing_.tokens() != 1 || next == layers_.end() || next->first == prefetched_unit_) return;
  const Layer& layer = next->second;
  if (!layer.predictor) return;
  const auto is_cached = [&](int32_t expert) {
    return std::ranges::any_of(device_states_, [&](const auto& entry) {
      return entry.second.cache.slot_of(layer.first_expert + expert) != ExpertCache::kNone;
    });
  };
  prefetched_unit_ = next->first;
  prefetched_.clear();
  for (int32_t expert = 0; expert < layer.experts; ++expert) {
    if (prefetched_.size() == routing_.experts.size()) return;
    if (!layer.predictor->is_likely(routing_.experts, expert) || is_cached(expert)) continue;
    advise(call, layer, expert);
    prefetched_.push_back(expert);
  }
}

void ExpertStream::advise(const LayerCall& call, const Layer& layer, int32_t expert) {
  prepare(layer, expert);
  for_each_range(layer, expert, [&](const StoredRange& from, uint64_t /*offset*/) {
    call.read_ahead.advise(from);
  });
}

// Announces the reads of the experts that follow the `used` first ones. The `advised` first ones
// are announced already. Returns the new value of `advised`.
size_t ExpertStream::advise(const LayerCall& call, std::span<const int32_t> experts, size_t advised,
                            size_t used) {
  const Layer& layer = layers_.at(call.unit);
  if (layer.storage_device != UnitPlacement::kOnDisk) return experts.size();
  const ExpertCache& cache = device_states_.at(call.device).cache;
  const size_t ahead =
      2 + call.read_ahead.distance() / devices_.arena(call.device).expert_slot_bytes;
  for (; advised < std::min(used + ahead, experts.size()); ++advised) {
    if (cache.slot_of(layer.first_expert + experts[advised]) == ExpertCache::kNone)
      advise(call, layer, experts[advised]);
  }
  if (advised == experts.size() && routing_.unit == call.unit) prefetch_next_layer(call);
  return advised;
}

void ExpertStream::use_in_turn(const LayerCall& call, std::span<const int32_t> experts,
                               size_t advised, const UseExpert& use) {
  const Layer& layer = layers_.at(call.unit);
  DeviceState& state = device_states_.at(call.device);
  const Arena& arena = devices_.arena(call.device);
  int32_t busy_slot = ExpertCache::kNone;
  for (size_t i = 0; i < experts.size(); ++i) {
    advised = advise(call, experts, advised, i);
    int32_t slot = state.cache.slot_of(layer.first_expert + experts[i]);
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
