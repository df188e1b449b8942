#include "runtime/arena.h"

#include "base/error.h"

namespace shardfit {
namespace {

class Cutter {
 public:
  explicit Cutter(const Region& whole) : whole_(whole) {}

  Region take(uint64_t bytes) {
    const Region region = whole_.part(taken_, bytes);
    taken_ += aligned(bytes);
    return region;
  }

  Region taken() const { return whole_.part(0, taken_); }

  void check_all_taken() const {
    if (taken_ == whole_.bytes) return;
    fail<Error>("the plan counted {} bytes where the runtime needs {}", whole_.bytes, taken_);
  }

 private:
  Region whole_;
  uint64_t taken_ = 0;
};

}  // namespace

Arena::Arena(Device& device, int index, const Description& model, const Placement& placement,
             const Footprint& footprint) {
  const DeviceUse use = placement.uses(footprint)[index];
  const uint64_t dense_bytes = use.aligned_weights + use.ring() + use.workspace;
  all = {device.allocate(use.total(), dense_bytes), 0, use.total()};
  Cutter sections(all);
  Cutter resident(sections.take(use.aligned_weights));
  for (int slot = 0; slot < use.ring_slots(); ++slot) slots.push_back(sections.take(use.slot));
  call.workspace = sections.take(use.workspace);
  call.tokens = sections.take(footprint.inputs.tokens);
  call.outputs = sections.take(footprint.inputs.outputs);
  call.angles = sections.take(footprint.inputs.angles);
  call.page_tables = sections.take(footprint.inputs.page_tables);
  activations = sections.take(use.activations);
  borrowed_cache = sections.take(use.borrowed_kv);

  // Weights lie in the order of their use, so a prefetch past the end of one finds the next.
  const auto take_weights = [&](const Unit& unit) {
    for (const Step& step : unit.steps) {
      for (const ParameterId id : step.parameters) {
        if (!weights.contains(id)) weights[id] = resident.take(model.parameters[id].matrix.bytes());
      }
    }
  };
  Cutter cache(sections.take(use.kv));
  for (size_t unit = 0; unit < model.units.size(); ++unit) {
    const Home home = placement.homes[unit];
    if (home.device != index) continue;
    if (home.store() == index) take_weights(model.units[unit]);
    for (const Step& step : model.units[unit].steps) {
      if (const auto* attention = std::get_if<step::Attention>(&step.kind)) {
        const KvLayout layout = kv_layout(model.states[attention->state], placement.sizing);
        caches[attention->state] = cache.take(placement.sizing.pages() * layout.page_bytes());
      }
    }
  }
  own_weights = resident.taken();
  for (size_t unit = 0; unit < model.units.size(); ++unit) {
    if (placement.homes[unit].lender == index) take_weights(model.units[unit]);
  }
  for (const Cutter& cutter : {sections, resident, cache}) cutter.check_all_taken();
}

}  // namespace shardfit
