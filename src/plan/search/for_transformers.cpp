// Plans a device map that transformers can run, which has limits that shardfit does not have.
// transformers runs all CPU- and disk-offloaded modules on the lowest-numbered GPU. It also moves
// activations only when they enter a module that has a key in the map.

#include <algorithm>
#include <map>

#include "base/error.h"
#include "plan/search/search.h"
#include "shardfit/size.h"

namespace shardfit {
namespace {

bool is_on_gpu(const Placement& placement, const UnitPlacement& unit_placement) {
  return !unit_placement.streamed && !placement.devices[unit_placement.stored_on()].name.is_host();
}

std::optional<int> first_gpu(const Placement& placement) {
  std::optional<int> first;
  for (const UnitPlacement& unit_placement : placement.units) {
    if (is_on_gpu(placement, unit_placement))
      first = std::min(unit_placement.stored_on(), first.value_or(INT32_MAX));
  }
  return first;
}

// transformers fetches one module at a time: a matrix, or all the experts of a layer.
uint64_t largest_module_bytes(const Graph& model, const PlacementUnit& unit) {
  uint64_t largest = 0;
  for (const Node& node : unit.nodes) {
    uint64_t bytes = 0;
    for (const ParameterId id : node.parameters) bytes += model.parameters[id].bytes();
    largest = std::max(largest, bytes);
  }
  return largest;
}

struct Headroom {
  int gpu = 0;
  uint64_t bytes = 0;
};

/// Returns the room that the first GPU needs for offloaded modules, unless it has that to spare.
std::optional<Headroom> missing_headroom(const Graph& model, const Placement& placement) {
  const std::optional<int> gpu = first_gpu(placement);
  if (!gpu) return std::nullopt;
  const MemoryProfile profile(model, placement.config);
  uint64_t fetched = 0;
  uint64_t caches = 0;
  for (size_t unit = 0; unit < model.units.size(); ++unit) {
    const UnitPlacement& unit_placement = placement.units[unit];
    if (is_on_gpu(placement, unit_placement)) continue;
    fetched = std::max(fetched, largest_module_bytes(model, model.units[unit]));
    if (unit_placement.device != *gpu) caches += profile.units[unit].kv;
  }
  const ArenaLayout layout = placement.arena_layouts(profile)[*gpu];
  const uint64_t own = layout.total() - layout.ring() - layout.expert_cache() - layout.streamed_kv;
  if (own + fetched + caches <= placement.devices[*gpu].bytes) return std::nullopt;
  return Headroom{*gpu, fetched + caches};
}

// Finds a block that transformers cannot run. If a block has several keys, transformers adds the
// residual without moving the two tensors to one GPU.
std::optional<size_t> block_between_gpus(const Graph& model, const Placement& placement) {
  const auto execution_device = [&, first = first_gpu(placement).value_or(0)](size_t unit) {
    const UnitPlacement& unit_placement = placement.units[unit];
    return is_on_gpu(placement, unit_placement) ? unit_placement.stored_on() : first;
  };
  for (size_t block = 1; block + 1 < model.units.size(); ++block) {
    if (model.units[block + 1].is_experts() &&
        placement.units[block] != placement.units[block + 1] &&
        (execution_device(block) != execution_device(block - 1) ||
         execution_device(block) != execution_device(block + 1))) {
      return block;
    }
  }
  return std::nullopt;
}

std::string headroom_note(const Headroom& room, const PlacementProblem& problem) {
  return fmt::format("transformers needs {} of {} to run what is offloaded",
                     format_size(room.bytes), problem.devices[room.gpu].name.text());
}

// Each round reserves more of a budget than the round before, so the loop ends.
std::optional<Placement> search_with_headroom(const PlacementProblem& problem, Headroom needed,
                                              std::vector<std::string>& notes) {
  PlacementProblem lowered = problem;
  std::map<int, Headroom> rooms;
  std::optional<Placement> found;
  for (std::optional<Headroom> room = needed; room;
       room = missing_headroom(*problem.model, *found)) {
    rooms[room->gpu] = *room;
    const uint64_t budget = problem.devices[room->gpu].bytes;
    lowered.devices[room->gpu].bytes = budget - std::min(budget, room->bytes);
    found = search(lowered);
    if (!found) return std::nullopt;
    found->devices = problem.devices;
  }
  for (const auto& [gpu, room] : rooms) {
    const bool is_used = first_gpu(*found) == gpu;
    notes.push_back(headroom_note(room, problem) +
                    (is_used ? ", which the map leaves free" : ", so the map does without it"));
  }
  return found;
}

}  // namespace

std::optional<Placement> search_for_transformers(const PlacementProblem& problem,
                                                 std::vector<std::string>& notes) {
  const Graph& model = *problem.model;
  std::optional<Placement> found = search(problem);
  if (!found) return std::nullopt;
  if (const std::optional<Headroom> room = missing_headroom(model, *found)) {
    if (std::optional<Placement> roomier = search_with_headroom(problem, *room, notes)) {
      found = std::move(roomier);
    } else {
      notes.push_back(headroom_note(*room, problem) + ", so it may run out of memory");
    }
  }
  if (const std::optional<size_t> block = block_between_gpus(model, *found)) {
    notes.push_back(
        fmt::format("transformers cannot run {}: where experts are placed separately, all of their "
                    "block and the module before it must run on one GPU",
                    model.units[*block].module));
  }
  return found;
}

}  // namespace shardfit
