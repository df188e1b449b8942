#include "machine.h"

#include <sanitizer/asan_interface.h>

#include <cstdlib>
#include <random>

namespace shim {

bool Mark::has_passed() const {
  return !line || line->finished >= count;
}

std::optional<int> Machine::owner(const void* memory, size_t bytes) const {
  const auto* start = static_cast<const std::byte*>(memory);
  auto found = blocks.upper_bound(start);
  if (found == blocks.begin()) return std::nullopt;
  --found;
  if (start + bytes > found->first + found->second.bytes) return std::nullopt;
  return found->second.gpu;
}

void Machine::push(cudaStream_t stream, Line::Item item) {
  if (stream->line->captured) forbid("a capture holds something other than kernels");
  item.serial = ++serial;
  stream->line->items.push_back(std::move(item));
}

bool Machine::has_kernel_before(int gpu, int64_t later) const {
  return std::ranges::any_of(lines, [&](const auto& line) {
    return line->gpu == gpu && std::ranges::any_of(line->items, [&](const Line::Item& item) {
             return item.is_kernel && item.serial < later;
           });
  });
}

void Machine::expose(int gpu) {
  if (gpu == exposed) return;
  for (const auto& [start, block] : blocks) {
    if (block.gpu == kHost) continue;
    if (block.gpu == exposed) ASAN_POISON_MEMORY_REGION(start, block.bytes);
    if (block.gpu == gpu) ASAN_UNPOISON_MEMORY_REGION(start, block.bytes);
  }
  exposed = gpu;
}

// A randomly picked stream runs either as far as it can or for a few items, so some get far ahead.
void Machine::run_until(const Mark& mark) {
  static std::minstd_rand random;  // NOLINT
  const auto can_go = [](const auto& line) {
    return !line->items.empty() && line->items.front().after.has_passed();
  };
  while (!mark.has_passed()) {
    if (std::ranges::none_of(lines, can_go)) forbid("the streams wait for each other");
    const std::shared_ptr<Line> line = lines[random() % lines.size()];
    for (auto left = random() % 2 == 0 ? SIZE_MAX : random() % 4; left > 0 && can_go(line);
         --left) {
      if (const Work& work = line->items.front().work) {
        expose(line->gpu);
        work();
      }
      line->items.pop_front();
      ++line->finished;
    }
  }
  expose(kHost);
  std::erase_if(lines,
                [](const auto& line) { return line.use_count() == 1 && line->items.empty(); });
}

Machine& machine() {
  static auto* const one = new Machine;  // It outlives whatever holds its handles.
  return *one;
}

int& current_gpu() {
  thread_local int gpu = 0;
  return gpu;
}

cudaError_t enter(const std::function<cudaError_t(Machine&)>& call) {
  Machine& state = machine();
  const std::lock_guard lock(state.mutex);
  ++state.counts.calls;
  if (state.settings.calls_to_failure-- == 0) {
    if (!state.settings.sticky) return cudaErrorInvalidValue;
    state.sticky_error = cudaErrorIllegalAddress;
  }
  return state.sticky_error != cudaSuccess ? state.sticky_error : call(state);
}

cudaError_t queue_kernel(cudaStream_t stream, Work work) {
  return enter([&](Machine& state) {
    if (stream->line->gpu != current_gpu()) return cudaErrorInvalidResourceHandle;
    if (auto& captured = stream->line->captured) {
      captured->push_back(std::move(work));
    } else {
      state.push(stream, {.work = std::move(work), .is_kernel = true});
    }
    return cudaSuccess;
  });
}

Settings& settings() {
  return machine().settings;
}

Counts& counts() {
  return machine().counts;
}

int64_t resources() {
  return std::ssize(machine().blocks) + std::ssize(machine().handles);
}

uint64_t allocated_bytes(int gpu) {
  uint64_t bytes = 0;
  for (const auto& entry : machine().blocks)
    bytes += entry.second.gpu == gpu ? entry.second.bytes : 0;
  return bytes;
}

void restart() {
  Machine& state = machine();
  for (const auto& [start, block] : state.blocks) {
    if (block.is_ours) std::free(const_cast<std::byte*>(start));
  }
  for (const auto& line : state.lines) line->items.clear();
  state.blocks.clear();
  state.handles.clear();
  state.lines.clear();
  state.peers.clear();
  state.library_bytes.clear();
  state.settings = {};
  state.counts = {};
  state.sticky_error = cudaSuccess;
}

}  // namespace shim
