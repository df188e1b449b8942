#pragma once

#include <atomic>
#include <span>

#include "base/thread_pool.h"
#include "comm/transport.h"
#include "runtime/open_devices.h"

namespace shardfit {

/// How much is done at once. Other sizes add in another order, and so give other bytes.
struct Strides {
  int64_t call_tokens = 256;
  int64_t hessian_tokens = 496;  // No power of two, which would crowd rows into few cache sets.
};

/// Who does the work: this rank's threads and device, and the other ranks.
struct Crew {
  bool leads() const { return ranks.rank() == 0; }
  /// Gives every rank the same sums.
  void add_up(std::span<float> values) const { ranks.add_up({0, ranks.size()}, values, values); }
  /// Calls `work(index)` for each index below `count`, on this rank's threads.
  template <typename Work>
  void for_each(int64_t count, const Work& work) const {
    std::atomic<int64_t> next = 0;
    pool.run([&](const ThreadPool::Worker& /*worker*/) {
      for (int64_t index = next++; index < count; index = next++) work(index);
    });
  }
  /// Calls `work(part)` with each thread's part of [0, count).
  template <typename Work>
  void share(int64_t count, int64_t step, const Work& work) const {
    pool.run([&](const ThreadPool::Worker& worker) {
      if (const Range part = worker.share(count, step); !part.empty()) work(part);
    });
  }

  Transport& ranks;
  ThreadPool& pool;
  DeviceOpener& opener;
  const Rig& rig;
  DeviceName device;
  Strides strides;
};

}  // namespace shardfit
