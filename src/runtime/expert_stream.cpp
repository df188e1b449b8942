#include "runtime/expert_stream.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "device/blocking.h"
#include "device/local_index.h"

namespace shardfit {
namespace {

void upload_slots(Device& device, std::span<const int32_t> slots, const Arena& arena, Range some) {
  const auto bytes = std::as_bytes(slots.subspan(some.begin, some.size()));
  device.upload(bytes, arena.expert_slots.part(some.begin * sizeof(int32_t), bytes.size()));
}

}  // namespace

bool are_possible(std::span<const RoutedExpert> choices, int64_t chosen, int64_t experts) {
  for (int64_t i = 0; i < std::ssize(choices); ++i) {
    const float expert = choices[i].expert;
    if (is_remote(choices[i])) continue;
    const auto earlier = choices.subspan(i - i % chosen, i % chosen);
    if (!(expert >= 0 && expert < static_cast<float>(experts)) || expert != std::floor(expert) ||
        std::ranges::count(earlier, expert, &RoutedExpert::expert) > 0) {
      return false;
    }
  }
  return true;
}

uint64_t offset_in_slot(const Graph& model, const Node& experts, ParameterId id) {
  uint64_t offset = 0;
  for (const ParameterId before : experts.parameters) {
    if (before == id) break;
    offset += stride_of(model.parameters[before]);
  }
  return offset;
}

ExpertStream::ExpertStream(const Graph& model, const Placement& placement, WeightFiles& files,
                           std::span<const std::unique_ptr<Device>> devices,
                           std::span<const Arena> arenas, Courier& courier,
                           const Reporter& reporter)
    : model_(model), files_(files), devices_(devices), arenas_(arenas), courier_(courier) {
  int64_t total = 0;
  int64_t most_experts = 0;
  int64_t most_chosen = 0;
  for (int unit = 0; unit <= model.lm_head(); ++unit) {
    const UnitPlacement& home = placement.units[unit];
    if (!model.units[unit].is_experts() || home.stored_on() == home.device_for(Phase::prefill))
      continue;
    const Node& step = model.units[unit].nodes.front();
    const int64_t experts = expert_count(model, model.units[unit]);
    layers_[unit] = {&step, home.stored_on(), std::exchange(total, total + experts), experts};
    most_experts = std::max(most_experts, experts);
    most_chosen = std::max(most_chosen, top_k_of(model, step));
    if (home.streamed && !loader_) {
      loader_.emplace(model, placement.config.threads, files, reporter);
    }
  }
  if (layers_.empty()) return;

  no_slots_.assign(most_experts, ExpertCache::kNone);
  prepared_.resize(total);
  choices_.reserve(placement.config.chunk_tokens * most_chosen);
  wanted_.reserve(most_experts);
  missing_.reserve(most_experts);
  const std::vector<ArenaLayout> uses =
      placement.arena_layouts(MemoryProfile(model, placement.config));
  for (int device = 0; device < std::ssize(uses); ++device) {
    const int64_t slots = uses[device].expert_slots;
    if (slots == 0) continue;
    runners_.emplace(device, Runner{{total, slots},
                                    std::vector<Event>(slots),
                                    no_slots_,
                                    no_slots_,
                                    uses[device].ring_slots() > 1});
  }
}

void ExpertStream::run(const Turn& turn) {
  const Layer& layer = layers_.at(turn.unit);
  Runner& runner = runners_.at(turn.device);
  find_wanted(turn, layer, runner.cache);
  run_cached(turn, layer, runner);
  run_missing(turn, layer, runner);
}

void ExpertStream::find_wanted(const Turn& turn, const Layer& layer, ExpertCache& cache) {
  choices_.resize(turn.launch.count(turn.choices.rows) * top_k_of(model_, *layer.step));
  download_sync(*devices_[turn.device], turn.choices.region, std::span(choices_));

  if (!are_possible(choices_, top_k_of(model_, *layer.step), layer.experts)) {
    const std::string name = courier_.name(turn.device).text();
    throw_fault_error(fmt::format("{} has made an impossible choice among {}", name,
                                  model_.units[turn.unit].module),
                      {miscompute(name)});
  }
  wanted_.assign(layer.experts, false);
  for (const RoutedExpert& choice : choices_) {
    if (is_remote(choice)) continue;
    const auto expert = static_cast<int64_t>(choice.expert);
    wanted_[expert] = true;
    cache.count_use(layer.first + expert);
  }
}

void ExpertStream::run_cached(const Turn& turn, const Layer& layer, Runner& runner) {
  bool any = false;
  missing_.clear();
  for (int32_t expert = 0; expert < layer.experts; ++expert) {
    int32_t& slot = runner.cached_slots[expert];
    slot = wanted_[expert] ? runner.cache.slot_of(layer.first + expert) : ExpertCache::kNone;
    any |= slot != ExpertCache::kNone;
    if (wanted_[expert] && slot == ExpertCache::kNone) missing_.push_back(expert);
  }
  if (!any) return;

  Device& device = *devices_[turn.device];
  upload_slots(device, runner.cached_slots, arenas_[turn.device], {0, layer.experts});
  device.run(turn.program, turn.launch);
  const Event done = device.record(Queue::compute);
  for (const int32_t slot : std::span(runner.cached_slots).first(layer.experts)) {
    if (slot != ExpertCache::kNone) runner.slots_freed[slot] = done;
  }
}

// Runs one expert at a time. A GPU then computes while the next expert is copied, and a CPU finds
// each expert still in its hardware cache.
void ExpertStream::run_missing(const Turn& turn, const Layer& layer, Runner& runner) {
  Device& device = *devices_[turn.device];
  const Arena& arena = arenas_[turn.device];
  const size_t lead = 1 + ReadAhead::kDistance / arena.expert_slot_bytes;
  size_t advised = layer.store == UnitPlacement::kOnDisk ? 0 : missing_.size();
  int32_t busy = ExpertCache::kNone;
  for (size_t i = 0; i < missing_.size(); ++i) {
    for (; advised < std::min(i + lead + 1, missing_.size()); ++advised) {
      for_each_range(layer, missing_[advised], [&](const StoredRange& from, uint64_t /*offset*/) {
        turn.read_ahead.advise(from);
      });
    }
    const int32_t expert = missing_[i];
    prepare(layer, expert);
    const int32_t slot = runner.cache.admit(layer.first + expert, busy);
    device.await(Queue::copy, runner.slots_freed[slot]);
    fetch(turn, layer, expert, slot);
    device.await(Queue::compute, device.record(Queue::copy));

    runner.fetched_slots[expert] = slot;
    upload_slots(device, no_slots_, arena, {0, layer.experts});
    upload_slots(device, runner.fetched_slots, arena, {expert, expert + 1});
    device.run(turn.program, turn.launch);
    runner.slots_freed[slot] = device.record(Queue::compute);
    if (runner.overlaps) busy = slot;
  }
}

void ExpertStream::prepare(const Layer& layer, int64_t expert) {
  if (!loader_ || layer.store != UnitPlacement::kOnDisk || prepared_[layer.first + expert]) return;
  loader_->prepare_expert(layer.step->parameters, expert);
  prepared_[layer.first + expert] = true;
}

// Calls `visit(from, offset in a cache slot)` for each stored range of the expert. If the expert is
// stored on a device, the ranges refer to that device's arena.
template <typename Visit>
void ExpertStream::for_each_range(const Layer& layer, int64_t expert, const Visit& visit) const {
  for (const ParameterId id : layer.step->parameters) {
    const Parameter& parameter = model_.parameters[id];
    const uint64_t offset = offset_in_slot(model_, *layer.step, id);
    if (layer.store != UnitPlacement::kOnDisk) {
      const uint64_t first = arenas_[layer.store].weights.at(id).offset;
      visit({0, first + expert * stride_of(parameter), parameter.matrix.bytes()}, offset);
      continue;
    }
    for (const Plane plane : kPlanes) {
      if (parameter.matrix.bytes(plane) == 0) continue;
      visit(files_.find(id, plane, expert), offset + parameter.matrix.offset(plane));
    }
  }
}

void ExpertStream::fetch(const Turn& turn, const Layer& layer, int64_t expert, int32_t slot) {
  Device& device = *devices_[turn.device];
  const Arena& arena = arenas_[turn.device];
  for_each_range(layer, expert, [&](const StoredRange& from, uint64_t offset) {
    const Region to = arena.expert_cache.part(slot * arena.expert_slot_bytes + offset, from.bytes);
    if (layer.store == UnitPlacement::kOnDisk) {
      disk_bytes_ += from.bytes;
      return device.read(files_.files()[from.shard], from.offset, to);
    }
    courier_.lend({layer.store, turn.device},
                  arenas_[layer.store].all.part(from.offset, from.bytes), to);
  });
}

}  // namespace shardfit
