// Low-latency waiting on an atomic counter.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>

namespace shardfit {

constexpr size_t kCacheLine = 64;

inline void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

/// Waits until `counter` differs from `seen`. The thread first spins. It then yields, so that
/// another thread on the same core can run. It sleeps only after about 2 ms, which is longer than
/// the gap between two decode steps.
inline void wait_for_change(const std::atomic<uint32_t>& counter, uint32_t seen) {
  constexpr int kSpins = 500;
  constexpr int kYields = 4000;
  for (int round = 0; round < kSpins + kYields; ++round) {
    if (counter.load(std::memory_order_acquire) != seen) return;
    round < kSpins ? cpu_relax() : std::this_thread::yield();
  }
  counter.wait(seen);
}

inline void increment_and_notify(std::atomic<uint32_t>& counter) {
  counter.fetch_add(1);
  counter.notify_all();
}

}  // namespace shardfit
