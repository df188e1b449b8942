#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "base/thread_pool.h"
#include "device/host_call.h"

namespace shardfit::cpu {

/// What all workers bring to one operation.
struct Team {
  const HostCall& call;
  const ThreadPool::Worker& worker;
  std::atomic<int64_t>& claimed;  ///< Zero at first.
  std::byte* staged = nullptr;    ///< What `Kernels::stage` has made of a product's input.
  /// If set, this worker does these columns of a product alone, and `claimed` is its own.
  std::optional<Range> columns;

  /// The next task that no worker has taken. A core that runs slower then simply takes fewer.
  int64_t claim() const { return claimed.fetch_add(1, std::memory_order_relaxed); }
};

struct Peak {
  int64_t index = 0;  ///< Of the first largest value.
  bool all_finite = true;
};

/// The kernels of one instruction set.
struct Kernels {
  const char* isa;
  int64_t highway_target;

  // One worker does the rows that it is given.
  void (*embed)(const op::Embed&, const HostCall&, Range rows);
  void (*norm)(const op::Norm&, const HostCall&, Range rows);
  void (*round)(const op::Round&, const HostCall&, Range rows);
  void (*rope)(const op::Rope&, const HostCall&, Range rows);
  void (*combine)(const op::Combine&, const HostCall&, Range rows);
  void (*mix)(const op::Mix&, const HostCall&, Range rows);
  /// `values` are counted across the rows.
  void (*activate)(const op::Activate&, Range values);
  /// Without `ups`, they alternate with the gates. With them, `out` may be `gates`.
  void (*gate)(const Gating&, const float* gates, const float* ups, float* out, int64_t count);
  void (*follow)(const rule::Any&, Range rows);
  /// Rounds or reorders the input of a product that has `staged_row_bytes`.
  void (*stage)(const op::Linear&, const Team&, Range rows);

  // All workers call these together.
  void (*linear)(const op::Linear&, const Team&);
  /// The keys and values of these tokens are already in the cache.
  void (*attend)(const op::Attention&, const Team&, Range tokens);
  void (*multiply)(const op::Multiply&, const Team&);
  void (*multiply_heads)(const op::HeadProduct&, const Team&);
  void (*convolve)(const op::Convolve&, const Team&);
  void (*recur)(const op::Delta&, const Team&);

  // For sampling.
  Peak (*find_peak)(std::span<const float> scores);
  /// Writes exp((score - shift) * scale), where `weights` is not null, and returns the sum.
  double (*exponentiate)(std::span<const float> scores, float shift, float scale, float* weights);

  /// Reads memory as the products of a few tokens do. The result only keeps the loads alive.
  uint32_t (*scan)(std::span<const std::byte> memory);
};

/// Every set that was built, best first, whether or not this CPU has it.
std::vector<const Kernels*> built_kernels();

}  // namespace shardfit::cpu
