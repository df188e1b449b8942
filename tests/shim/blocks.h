// Runs a kernel on the CPU, one block after another, with a fiber for each thread. Blocks, warps
// and lanes run in random order and each runs as far as it can, so a missing barrier gives wrong
// results.

#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>

namespace shim {

constexpr size_t kSharedBytes = 48 * 1024;
constexpr unsigned kMaxThreads = 1024;

void run_grid(unsigned blocks, unsigned count, size_t shared_bytes,
              const std::function<void()>& thread);

enum class Barrier { warp, block, end };

/// Waits for the other threads of the warp or block. All must arrive at the same kind of barrier.
void wait_at(Barrier barrier);

uint64_t exchange_bits(uint64_t bits, unsigned from_lane);

template <typename T>
T exchange(T value, unsigned from_lane) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = exchange_bits(bits, from_lane);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

/// Aborts with a message. The shim calls this wherever CUDA's behavior would be undefined.
[[noreturn]] void abort_on_misuse(const char* what);

}  // namespace shim
