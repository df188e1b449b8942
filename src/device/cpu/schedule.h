// The CPU device's program: a list of ops and the barriers between them.
#pragma once

#include <atomic>
#include <vector>

#include "device/cpu/kernels.h"
#include "device/device.h"

namespace shardfit::cpu {

/// Runs a list of ops in one dispatch to the thread pool. A barrier precedes an op only if its
/// memory accesses conflict with another worker's earlier ones.
class Schedule final : public Program {
 public:
  Schedule(const Kernels& kernels, const std::vector<Op>& ops, const CallRegions& regions);

  void run(ThreadPool& pool, const Launch& launch);

 private:
  struct Task {
    Op operation;
    /// If true, the rows are split evenly among the workers. If there are few rows, worker 0 takes
    /// them all.
    bool is_row_pass = false;
    bool barrier_before = false;
    bool barrier_before_few_rows = false;
  };
  struct alignas(64) Counter {
    std::atomic<int64_t> claimed = 0;
  };

  void place_barriers(bool few_rows);

  const Kernels& kernels_;
  CallRegions regions_;
  uint64_t staged_row_bytes_ = 0;
  std::vector<std::pair<MoeShape, RowKind>> moe_shapes_;
  std::vector<Task> tasks_;
  std::vector<Counter> counters_;
};

}  // namespace shardfit::cpu
