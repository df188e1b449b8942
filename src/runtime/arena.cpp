#include "runtime/arena.h"

#include "base/error.h"
#include "model/passes/substitute.h"

namespace shardfit {

Region BumpAllocator::allocate(uint64_t bytes) {
  const Region region = buffer_.part(used_, bytes);
  used_ += aligned(bytes);
  return region;
}

void BumpAllocator::check_fully_used() const {
  if (used_ == buffer_.bytes) return;
  fail<Error>("the plan counted {} bytes where the runtime needs {}", buffer_.bytes, used_);
}

Arena::Arena(Device& device, int index, const Graph& model, const Placement& placement,
             const MemoryProfile& profile) {
  const ArenaLayout layout = placement.arena_layouts(profile)[index];
  const uint64_t dense_bytes = placement.config.training
                                   ? layout.total()
                                   : layout.aligned_weights + layout.substitutes + layout.ring() +
                                         layout.expert_cache() + layout.workspace;
  all = {device.allocate(layout.total(), dense_bytes), 0, layout.total()};
  BumpAllocator sections(all);
  BumpAllocator resident(sections.allocate(layout.aligned_weights));
  BumpAllocator copies(sections.allocate(layout.substitutes));
  for (int slot = 0; slot < layout.ring_slots(); ++slot)
    stream_slots.push_back(sections.allocate(layout.slot));
  expert_cache = sections.allocate(layout.expert_cache());
  expert_slot_bytes = layout.expert_slot;
  call.workspace = sections.allocate(layout.workspace);
  call.tokens = sections.allocate(profile.inputs.tokens);
  call.outputs = sections.allocate(profile.inputs.outputs);
  for (const Rotary& rotary : model.config.rotaries) {
    rope_angles.push_back(sections.allocate(angle_bytes(rotary, placement.config)));
  }
  expert_slots = sections.allocate(profile.inputs.expert_slots);
  call.page_tables = sections.allocate(profile.inputs.page_tables);
  activations = sections.allocate(layout.activations);
  streamed_kv = sections.allocate(layout.streamed_kv);
  training_inputs = sections.allocate(profile.inputs.training);
  optimizer_state = sections.allocate(layout.optimizer_state);
  BumpAllocator saved(sections.allocate(layout.saved_activations));
  all_gathered = sections.allocate(layout.all_gathered);

  // Weights are laid out in order of use, so a prefetch past the end of one reaches the next.
  const auto allocate_weights = [&](std::span<const Node> nodes) {
    for (const ParameterId id : parameters_of(nodes)) {
      const Parameter& parameter = model.parameters[id];
      if (weights.contains(id) || parameter.requires_grad) continue;
      weights[id] = resident.allocate(stack_bytes(parameter, parameter.matrix));
    }
  };
  BumpAllocator cache(sections.allocate(layout.kv));
  BumpAllocator saved_states(sections.allocate(layout.snapshots));
  for (size_t unit = 0; unit < model.units.size(); ++unit) {
    const UnitPlacement unit_placement = placement.units[unit];
    if (unit_placement.device == index && unit_placement.stored_on() == index)
      allocate_weights(stored_nodes(model.units[unit]));
    if (unit_placement.runs_on(index)) allocate_weights(nodes_after_experts(model.units[unit]));
    if (unit_placement.device != index) continue;
    if (placement.config.training) {
      saved_activations[static_cast<int>(unit)] =
          saved.allocate(profile.units[unit].saved_activations);
      continue;
    }
    if (profile.has_substitute(static_cast<int>(unit), unit_placement)) {
      for (const ParameterId id : parameters_of(stored_nodes(model.units[unit]))) {
        const Parameter& parameter = model.parameters[id];
        substitutes[id] = copies.allocate(stack_bytes(parameter, substitute_matrix(parameter)));
      }
    }
    for (const Node& node : model.units[unit].nodes) {
      const std::optional<int> state = node.state();
      if (!state || caches.contains(*state)) continue;
      caches[*state] = cache.allocate(cache_bytes(model.states[*state], placement.config));
      for (const Snapshot kind : {Snapshot::prompt, Snapshot::draft}) {
        if (has_snapshot(model.states[*state], placement.config, kind))
          snapshots[{*state, kind}] = saved_states.allocate(caches[*state].bytes);
      }
    }
  }
  own_weights = resident.used();
  for (size_t unit = 0; unit < model.units.size(); ++unit) {
    if (placement.units[unit].storage_device == index)
      allocate_weights(stored_nodes(model.units[unit]));
  }
  for (const BumpAllocator& allocator : {sections, resident, copies, cache, saved_states, saved})
    allocator.check_fully_used();
}

}  // namespace shardfit
