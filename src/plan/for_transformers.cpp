#include "plan/for_transformers.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "shardfit/size.h"

namespace shardfit {
namespace {

bool is_on_gpu(const Placement& placement, const Home& home) {
  return !home.streamed && !placement.devices[home.store()].name.is_host();
}

std::optional<int> first_gpu(const Placement& placement) {
  std::optional<int> first;
  for (const Home& home : placement.homes) {
    if (is_on_gpu(placement, home)) first = std::min(home.store(), first.value_or(INT32_MAX));
  }
  return first;
}

// transformers fetches one module at a time: a matrix, or all the experts of a layer.
uint64_t largest_module_bytes(const Graph& model, const PlacementUnit& unit) {
  uint64_t largest = 0;
  for (const Node& step : unit.nodes) {
    uint64_t bytes = 0;
    for (const ParameterId id : step.parameters) bytes += model.parameters[id].bytes();
    largest = std::max(largest, bytes);
  }
  return largest;
}

struct Room {
  int gpu = 0;
  uint64_t bytes = 0;
};

/// Returns the room that the first GPU needs for offloaded modules, unless it has that to spare.
std::optional<Room> lacking_room(const Graph& model, const Placement& placement) {
  const std::optional<int> gpu = first_gpu(placement);
  if (!gpu) return std::nullopt;
  const Footprint footprint(model, placement.sizing);
  uint64_t fetched = 0;
  uint64_t caches = 0;
  for (size_t unit = 0; unit < model.units.size(); ++unit) {
    const Home& home = placement.homes[unit];
    if (is_on_gpu(placement, home)) continue;
    fetched = std::max(fetched, largest_module_bytes(model, model.units[unit]));
    if (home.device != *gpu) caches += footprint.units[unit].kv;
  }
  const DeviceUse use = placement.uses(footprint)[*gpu];
  const uint64_t own = use.total() - use.ring() - use.expert_cache() - use.borrowed_kv;
  if (own + fetched + caches <= placement.devices[*gpu].bytes) return std::nullopt;
  return Room{*gpu, fetched + caches};
}

// Finds a block that transformers cannot run. If a block has several keys, transformers adds the
// residual without moving the two tensors to one GPU.
std::optional<size_t> block_between_gpus(const Graph& model, const Placement& placement) {
  const auto runner = [&, first = first_gpu(placement).value_or(0)](size_t unit) {
    const Home& home = placement.homes[unit];
    return is_on_gpu(placement, home) ? home.store() : first;
  };
  for (size_t block = 1; block + 1 < model.units.size(); ++block) {
    if (model.units[block + 1].is_experts() &&
        placement.homes[block] != placement.homes[block + 1] &&
        (runner(block) != runner(block - 1) || runner(block) != runner(block + 1))) {
      return block;
    }
  }
  return std::nullopt;
}

std::string words_for(const Room& room, const Problem& problem) {
  return fmt::format("transformers needs {} of {} to run what is offloaded",
                     format_size(room.bytes), problem.devices[room.gpu].name.text());
}

// Each round reserves more of a budget than the round before, so the loop ends.
std::optional<Placement> search_with_room(const Problem& problem, Room needed,
                                          std::vector<std::string>& notes) {
  Problem lowered = problem;
  std::map<int, Room> rooms;
  std::optional<Placement> found;
  for (std::optional<Room> room = needed; room; room = lacking_room(*problem.model, *found)) {
    rooms[room->gpu] = *room;
    const uint64_t budget = problem.devices[room->gpu].bytes;
    lowered.devices[room->gpu].bytes = budget - std::min(budget, room->bytes);
    found = search(lowered);
    if (!found) return std::nullopt;
    found->devices = problem.devices;
  }
  for (const auto& [gpu, room] : rooms) {
    const bool is_used = first_gpu(*found) == gpu;
    notes.push_back(words_for(room, problem) +
                    (is_used ? ", which the map leaves free" : ", so the map does without it"));
  }
  return found;
}

}  // namespace

std::optional<Placement> search_for_transformers(const Problem& problem,
                                                 std::vector<std::string>& notes) {
  const Graph& model = *problem.model;
  std::optional<Placement> found = search(problem);
  if (!found) return std::nullopt;
  if (const std::optional<Room> room = lacking_room(model, *found)) {
    if (std::optional<Placement> roomier = search_with_room(problem, *room, notes)) {
      found = std::move(roomier);
    } else {
      notes.push_back(words_for(*room, problem) + ", so it may run out of memory");
    }
  }
  if (const std::optional<size_t> block = block_between_gpus(model, *found)) {
    notes.push_back(fmt::format(
        "transformers cannot run {}: where experts lie apart, all of their block and the module "
        "before it must run on one GPU",
        model.units[*block].module));
  }
  return found;
}

}  // namespace shardfit
