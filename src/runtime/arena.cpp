#include "runtime/arena.h"

#include "base/error.h"

namespace shardfit {

Region Cutter::take(uint64_t bytes) {
  const Region region = whole_.part(taken_, bytes);
  taken_ += aligned(bytes);
  return region;
}

void Cutter::check_all_taken() const {
  if (taken_ == whole_.bytes) return;
  fail<Error>("the plan counted {} bytes where the runtime needs {}", whole_.bytes, taken_);
}

Arena::Arena(Device& device, int index, const Graph& model, const Placement& placement,
             const MemoryProfile& footprint) {
  const ArenaLayout use = placement.arena_layouts(footprint)[index];
  const uint64_t dense_bytes = placement.config.training ? use.total()
                                                         : use.aligned_weights + use.ring() +
                                                               use.expert_cache() + use.workspace;
  all = {device.allocate(use.total(), dense_bytes), 0, use.total()};
  Cutter sections(all);
  Cutter resident(sections.take(use.aligned_weights));
  for (int slot = 0; slot < use.ring_slots(); ++slot) slots.push_back(sections.take(use.slot));
  expert_cache = sections.take(use.expert_cache());
  expert_slot_bytes = use.expert_slot;
  call.workspace = sections.take(use.workspace);
  call.tokens = sections.take(footprint.inputs.tokens);
  call.outputs = sections.take(footprint.inputs.outputs);
  for (const Rotary& rotary : model.config.rotaries) {
    angles.push_back(sections.take(angle_bytes(rotary, placement.config)));
  }
  expert_slots = sections.take(footprint.inputs.expert_slots);
  call.page_tables = sections.take(footprint.inputs.page_tables);
  activations = sections.take(use.activations);
  borrowed_cache = sections.take(use.streamed_kv);
  training_inputs = sections.take(footprint.inputs.training);
  learned = sections.take(use.optimizer_state);
  kept = sections.take(use.saved_activations);
  gathered = sections.take(use.all_gathered);

  // Weights are laid out in order of use, so a prefetch past the end of one reaches the next.
  const auto take_weights = [&](std::span<const Node> steps) {
    for (const ParameterId id : parameters_of(steps)) {
      const Parameter& parameter = model.parameters[id];
      if (weights.contains(id) || parameter.requires_grad) continue;
      weights[id] = resident.take(stack_bytes(parameter));
    }
  };
  Cutter cache(sections.take(use.kv));
  for (size_t unit = 0; unit < model.units.size(); ++unit) {
    const UnitPlacement home = placement.units[unit];
    if (home.device == index && home.stored_on() == index)
      take_weights(stored_nodes(model.units[unit]));
    if (home.runs_on(index)) take_weights(nodes_after_experts(model.units[unit]));
    if (home.device != index) continue;
    if (placement.config.training) continue;
    for (const Node& step : model.units[unit].nodes) {
      if (const std::optional<int> state = step.state(); state && !caches.contains(*state)) {
        caches[*state] = cache.take(cache_bytes(model.states[*state], placement.config));
      }
    }
  }
  own_weights = resident.taken();
  for (size_t unit = 0; unit < model.units.size(); ++unit) {
    if (placement.units[unit].storage_device == index)
      take_weights(stored_nodes(model.units[unit]));
  }
  for (const Cutter& cutter : {sections, resident, cache}) cutter.check_all_taken();
}

}  // namespace shardfit
