// The threads, device and ranks that a calibration run works with.
#pragma once

#include <atomic>
#include <span>

#include "base/thread_pool.h"
#include "distributed/transport.h"
#include "runtime/open_devices.h"

namespace shardfit {

/// Tokens per forward call and per Hessian update. The sizes set the order of float additions, so
/// changing them changes the output bytes.
struct BatchSizes {
  int64_t forward_tokens = 256;
  int64_t hessian_tokens = 496;  // A power of two would cause CPU cache conflicts between rows.
};

struct CalibrationPlan;

struct CalibrationContext {
  bool is_rank_zero() const { return ranks.rank() == 0; }
  /// Sums `values` over all ranks, in place.
  void all_reduce(std::span<float> values) const {
    ranks.all_reduce({0, ranks.size()}, values, values);
  }
  /// Calls `work(index)` for each index below `count`, on this rank's threads.
  template <typename Work>
  void parallel_for(int64_t count, const Work& work) const {
    std::atomic<int64_t> next = 0;
    pool.run([&](const ThreadPool::Worker& /*worker*/) {
      for (int64_t index = next++; index < count; index = next++) work(index);
    });
  }
  /// Splits [0, count) among this rank's threads, and calls `work(range)` on each.
  template <typename Work>
  void parallel_ranges(int64_t count, int64_t alignment, const Work& work) const {
    pool.run([&](const ThreadPool::Worker& worker) {
      if (const Range part = worker.share(count, alignment); !part.empty()) work(part);
    });
  }

  Transport& ranks;
  ThreadPool& pool;
  DeviceOpener& opener;
  const RuntimeEnv& env;
  DeviceName device;  ///< Where Hessians are accumulated.
  BatchSizes batch_sizes;
  const CalibrationPlan* plan = nullptr;
  bool quantize_activations = false;  ///< Allows Hessians to be computed from bf16 or TF32 inputs.
};

}  // namespace shardfit
