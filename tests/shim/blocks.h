#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>

/// Runs a kernel's blocks one after another, with their threads as fibers. Blocks, warps and lanes
/// go in a changing order and each runs as far as it may, so a missing barrier gives wrong results.
namespace shim {

constexpr size_t kSharedBytes = 48 * 1024;
constexpr unsigned kMostThreads = 1024;

void run_grid(unsigned blocks, unsigned count, size_t shared_bytes,
              const std::function<void()>& thread);

enum class Meeting { warp, block, end };

/// Waits for the others of the warp or the block. All must come, and for the same kind of meeting.
void meet(Meeting meeting);

uint64_t exchange_bits(uint64_t bits, unsigned from_lane);

template <typename T>
T exchange(T value, unsigned from_lane) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = exchange_bits(bits, from_lane);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

/// For what CUDA leaves undefined.
[[noreturn]] void forbid(const char* what);

}  // namespace shim
