#include "machine.h"

#include <sanitizer/asan_interface.h>

#include <cstdlib>
#include <random>

namespace shim {

bool Mark::has_passed() const {
  return !queue || queue->finished >= count;
}

std::optional<int> Machine::owner(const void* memory, size_t bytes) const {
  const auto* start = static_cast<const std::byte*>(memory);
  auto found = allocations.upper_bound(start);
  if (found == allocations.begin()) return std::nullopt;
  --found;
  if (start + bytes > found->first + found->second.bytes) return std::nullopt;
  return found->second.gpu;
}

void Machine::push(cudaStream_t stream, StreamQueue::Item item) {
  if (stream->queue->captured) abort_on_misuse("a capture holds something other than kernels");
  item.serial = ++serial;
  stream->queue->items.push_back(std::move(item));
}

bool Machine::has_kernel_before(int gpu, int64_t later) const {
  return std::ranges::any_of(queues, [&](const auto& queue) {
    return queue->gpu == gpu &&
           std::ranges::any_of(queue->items, [&](const StreamQueue::Item& item) {
             return item.is_kernel && item.serial < later;
           });
  });
}

void Machine::expose(int gpu) {
  if (gpu == exposed) return;
  for (const auto& [start, allocation] : allocations) {
    if (allocation.gpu == kHost) continue;
    if (allocation.gpu == exposed) ASAN_POISON_MEMORY_REGION(start, allocation.bytes);
    if (allocation.gpu == gpu) ASAN_UNPOISON_MEMORY_REGION(start, allocation.bytes);
  }
  exposed = gpu;
}

// A randomly picked stream runs either as far as it can or for a few items, so some get far ahead.
void Machine::run_until(const Mark& mark) {
  static std::minstd_rand random;  // NOLINT
  const auto can_go = [](const auto& queue) {
    return !queue->items.empty() && queue->items.front().after.has_passed();
  };
  while (!mark.has_passed()) {
    if (std::ranges::none_of(queues, can_go)) abort_on_misuse("the streams wait for each other");
    const std::shared_ptr<StreamQueue> queue = queues[random() % queues.size()];
    for (auto left = random() % 2 == 0 ? SIZE_MAX : random() % 4; left > 0 && can_go(queue);
         --left) {
      if (const Work& work = queue->items.front().work) {
        expose(queue->gpu);
        work();
      }
      queue->items.pop_front();
      ++queue->finished;
    }
  }
  expose(kHost);
  std::erase_if(queues,
                [](const auto& queue) { return queue.use_count() == 1 && queue->items.empty(); });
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
    if (stream->queue->gpu != current_gpu()) return cudaErrorInvalidResourceHandle;
    if (auto& captured = stream->queue->captured) {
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
  return std::ssize(machine().allocations) + std::ssize(machine().handles);
}

uint64_t allocated_bytes(int gpu) {
  uint64_t bytes = 0;
  for (const auto& entry : machine().allocations)
    bytes += entry.second.gpu == gpu ? entry.second.bytes : 0;
  return bytes;
}

void restart() {
  Machine& state = machine();
  for (const auto& [start, allocation] : state.allocations) {
    if (allocation.is_ours) std::free(const_cast<std::byte*>(start));
  }
  for (const auto& queue : state.queues) queue->items.clear();
  state.allocations.clear();
  state.handles.clear();
  state.queues.clear();
  state.peers.clear();
  state.library_bytes.clear();
  state.settings = {};
  state.counts = {};
  state.sticky_error = cudaSuccess;
}

}  // namespace shim
