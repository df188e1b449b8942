// The table of CPU kernels. One table is built for each instruction set.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "base/thread_pool.h"
#include "device/host_call.h"
#include "quant/cpu_workspace.h"

namespace shardfit::cpu {

/// The dot-product instructions that a kernel set uses beyond those of its Highway target.
enum class Extension {
  none,
  dot,   ///< 8-bit dot products: VNNI on x86, and SDOT on Arm.
  bf16,  ///< AVX-512 BF16, and VNNI.
  i8mm,  ///< Arm's 8-bit matrix multiplication, and SDOT.
};

inline bool quantizes_input(const op::Linear& linear, Extension extension) {
  return quantizes_input(linear.weight.matrix, linear.quantize_activations,
                         extension == Extension::bf16);
}

/// Returns whether `Kernels::stage` must prepare the matmul's input.
inline bool stages_input(const op::Linear& linear, Extension extension) {
  return quantizes_input(linear, extension) || linear.weight.matrix.scaling.act_order;
}

struct WorkerContext {
  Extension extension;
  const HostCall& call;
  const ThreadPool::Worker& worker;
  std::atomic<int64_t>& claimed;  ///< Number of tasks claimed so far. It starts at zero.
  std::byte* staged = nullptr;    ///< The matmul input as prepared by `Kernels::stage`.
  /// If set, this worker computes these output columns of a matmul without the other workers. It
  /// then has its own `claimed` counter.
  std::optional<Range> columns;

  /// Claims the next free task. A slower core simply claims fewer tasks.
  int64_t claim() const { return claimed.fetch_add(1, std::memory_order_relaxed); }
};

struct ArgMax {
  int64_t index = 0;  ///< Index of the first maximum.
  bool all_finite = true;
};

struct Kernels {
  const char* isa;
  int64_t highway_target;
  Extension extension;

  // Each worker calls these kernels independently, on its own rows.
  void (*embed)(const op::Embedding&, const HostCall&, Range rows);
  void (*norm)(const op::Norm&, const HostCall&, Range rows);
  void (*fake_quant)(const op::FakeQuant&, const HostCall&, Range rows);
  void (*rope)(const op::Rope&, const HostCall&, Range rows);
  void (*binary)(const op::Binary&, const HostCall&, Range rows);
  void (*moe_combine)(const op::MoeCombine&, const HostCall&, Range rows);
  /// `values` is a range of flat indices across the rows.
  void (*unary)(const op::Unary&, Range values);
  /// Applies a GLU. If `ups` is null, `gates` holds gate and up values interleaved. Otherwise `out`
  /// may alias `gates`.
  void (*gate)(const GluParams&, const float* gates, const float* ups, float* out, int64_t count);
  void (*run_rowwise)(const rowwise::Any&, Range rows);
  /// Quantizes or permutes the input of a matmul for which `stages_input` is true.
  void (*stage)(const op::Linear&, const WorkerContext&, Range rows);

  // All workers call these together.
  void (*linear)(const op::Linear&, const WorkerContext&);
  /// The keys and values of these tokens must already be in the KV cache.
  void (*attend)(const op::Attention&, const WorkerContext&, Range tokens);
  void (*gemm)(const op::Gemm&, const WorkerContext&);
  void (*per_head_matmul)(const op::PerHeadMatmul&, const WorkerContext&);
  void (*causal_conv1d)(const op::CausalConv1d&, const WorkerContext&);
  void (*gated_delta_net)(const op::GatedDeltaNet&, const WorkerContext&);

  // For sampling.
  ArgMax (*argmax)(std::span<const float> scores);
  /// Returns the sum of exp((score - shift) * scale), and writes the terms to `weights` unless it
  /// is null.
  double (*exponentiate)(std::span<const float> scores, float shift, float scale, float* weights);

  /// Reads memory in the same pattern as a GEMV, to measure bandwidth. The result only stops the
  /// compiler from removing the loads.
  uint32_t (*scan)(std::span<const std::byte> memory);
};

/// Returns every kernel set that was built, best first, whether or not this CPU supports it.
std::vector<const Kernels*> built_kernels();

}  // namespace shardfit::cpu
