// The shim's CUDA calls for devices, memory and copies.

#include <sanitizer/asan_interface.h>

#include <cstdlib>
#include <sstream>
#include <string>

#include "machine.h"

using shim::enter;
using shim::kHost;
using shim::Machine;

namespace {

struct Card {
  const char* uuid;
  uint64_t bytes;
};
// Their sizes tell tests which is which.
constexpr Card kCards[] = {{"GPU-aaaaaaaa-0000-0000-0000-000000000000", 1024 << 20},
                           {"GPU-bbbbbbbb-0000-0000-0000-000000000000", 1536 << 20}};

// Parses a list of indices or UUID prefixes, and stops at the first entry that names no GPU.
std::vector<Card> visible_cards() {
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  if (list == nullptr) return {std::begin(kCards), std::end(kCards)};
  std::vector<Card> cards;
  std::istringstream names(list);
  for (std::string name; std::getline(names, name, ',');) {
    const auto* card = std::ranges::find_if(kCards, [&](const Card& some) {
      return name == std::to_string(&some - kCards) ||
             (name.size() > 4 && std::string_view(some.uuid).starts_with(name));
    });
    if (card == std::end(kCards)) break;
    cards.push_back(*card);
  }
  return cards;
}

const std::vector<Card>& cards() {
  static const std::vector<Card> visible = visible_cards();
  return visible;
}

bool exists(int gpu) {
  return gpu >= 0 && gpu < std::ssize(cards());
}

uint64_t free_bytes(Machine& state) {
  const int gpu = shim::current_gpu();
  const uint64_t taken = shim::kContextBytes + state.library_bytes[gpu] +
                         state.settings.taken_by_others + shim::allocated_bytes(gpu);
  return cards()[gpu].bytes - std::min(cards()[gpu].bytes, taken);
}

cudaError_t allocate(void** memory, size_t bytes, int gpu) {
  return enter([&](Machine& state) {
    if (gpu != kHost && bytes > free_bytes(state)) return cudaErrorMemoryAllocation;
    *memory = nullptr;
    if (bytes == 0) return cudaSuccess;
    if (::posix_memalign(memory, 256, bytes) != 0) return cudaErrorMemoryAllocation;
    state.allocations[static_cast<std::byte*>(*memory)] = {bytes, gpu};
    if (gpu == kHost) return cudaSuccess;
    std::memset(*memory, 0xff, bytes);  // NaN
    ASAN_POISON_MEMORY_REGION(*memory, bytes);
    return cudaSuccess;
  });
}

// CUDA may wait for queued work here, but does not promise to, so this does not.
cudaError_t release(void* memory, bool on_host, bool is_ours) {
  return enter([&](Machine& state) {
    const auto found = state.allocations.find(static_cast<std::byte*>(memory));
    if (found == state.allocations.end() || (found->second.gpu == kHost) != on_host ||
        found->second.is_ours != is_ours) {
      shim::abort_on_misuse("memory is released twice, or by the wrong call");
    }
    state.allocations.erase(found);
    if (is_ours) std::free(memory);
    return cudaSuccess;
  });
}

cudaError_t queue_copy(void* to, const void* from, size_t bytes, cudaStream_t stream,
                       std::optional<std::pair<int, int>> peers) {
  const auto owners = [=] {
    const std::optional<int> source = shim::machine().owner(from, bytes);
    const std::optional<int> target = shim::machine().owner(to, bytes);
    if (!source || !target)
      shim::abort_on_misuse("a copy's memory is pageable, freed or too short");
    return std::pair(*source, *target);
  };
  return enter([&](Machine& state) {
    const int gpu = stream->queue->gpu;
    const std::pair<int, int> ends = owners();
    if (peers ? ends != *peers : ends != std::pair(gpu, kHost) && ends != std::pair(kHost, gpu)) {
      shim::abort_on_misuse("a copy touches the memory of the wrong GPU");
    }
    state.counts.peer_copies += peers ? 1 : 0;
    state.counts.uploaded_bytes += ends.first == kHost ? bytes : 0;
    state.counts.downloaded_bytes += ends.second == kHost ? bytes : 0;
    state.push(stream, {[=, &state, serial = state.serial + 1] {
                 if (ends.first == kHost && state.has_kernel_before(gpu, serial)) {
                   ++state.counts.overlapped_uploads;
                 }
                 owners();
                 if (peers && state.settings.peer_copies_fail) return;
                 state.expose(ends.first);
                 const std::string payload(static_cast<const char*>(from), bytes);
                 state.expose(ends.second);
                 payload.copy(static_cast<char*>(to), bytes);
               }});
    return cudaSuccess;
  });
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)

cudaError_t cudaGetLastError() {
  const std::lock_guard lock(shim::machine().mutex);
  return shim::machine().sticky_error;
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorIllegalAddress     ? "an illegal memory access was encountered"
         : error == cudaErrorMemoryAllocation ? "out of memory"
                                              : "the shim refused";
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = 12040;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = static_cast<int>(cards().size());
  return *count == 0 ? cudaErrorNoDevice : cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  const int version = shim::settings().capability;
  *value = attribute == cudaDevAttrComputeCapabilityMajor ? version / 10 : version % 10;
  return exists(device) ? cudaSuccess : cudaErrorInvalidDevice;
}

// It works even after a sticky error, and so is never made to fail.
cudaError_t cudaSetDevice(int device) {
  if (!exists(device)) return cudaErrorInvalidDevice;
  shim::current_gpu() = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* able, int device, int peer) {
  return enter([&](Machine& state) {
    *able = state.settings.peer_access && device != peer ? 1 : 0;
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned /*flags*/) {
  return enter([&](Machine& state) {
    if (!state.settings.peer_access || state.settings.refuses_peers) return cudaErrorTooManyPeers;
    const bool is_new = state.peers.emplace(shim::current_gpu(), peer).second;
    return is_new ? cudaSuccess : cudaErrorPeerAccessAlreadyEnabled;
  });
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return enter([&](Machine& state) {
    *free = free_bytes(state);
    *total = cards()[shim::current_gpu()].bytes;
    return cudaSuccess;
  });
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  return allocate(memory, bytes, shim::current_gpu());
}

cudaError_t cudaFree(void* memory) {
  return release(memory, false, true);
}

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned /*flags*/) {
  return allocate(memory, bytes, kHost);
}

cudaError_t cudaFreeHost(void* memory) {
  return release(memory, true, true);
}

cudaError_t cudaHostRegister(void* memory, size_t bytes, unsigned /*flags*/) {
  return enter([&](Machine& state) {
    if (!state.settings.can_pin) return cudaErrorMemoryAllocation;
    if (state.owner(memory, 1)) return cudaErrorHostMemoryAlreadyRegistered;
    state.allocations[static_cast<std::byte*>(memory)] = {bytes, kHost, false};
    return cudaSuccess;
  });
}

cudaError_t cudaHostUnregister(void* memory) {
  return release(memory, true, false);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* memory) {
  return enter([&](Machine& state) {
    const std::optional<int> owner = state.owner(memory, 1);
    attributes->type = !owner            ? cudaMemoryTypeUnregistered
                       : *owner == kHost ? cudaMemoryTypeHost
                                         : cudaMemoryTypeDevice;
    return cudaSuccess;
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  return queue_copy(to, from, bytes, stream, std::nullopt);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int to_device, const void* from, int from_device,
                                size_t bytes, cudaStream_t stream) {
  return queue_copy(to, from, bytes, stream, std::pair(from_device, to_device));
}

// NOLINTEND(readability-identifier-naming)
