// Highway compiles this file once for each instruction set.

#include "device/cpu/kernels.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

#include "device/cpu/targets.h"
#include "device/host_fake_quant.h"
#include "device/rowwise_forward.h"
#include "device/rowwise_training.h"
#include "quant/cpu_workspace.h"
#include "quant/half.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/kernels.cpp"
#include <hwy/foreach_target.h>  // NOLINT(bugprone-suspicious-include)

#include <hwy/highway.h>

#if HWY_TARGET & SHARDFIT_TARGETS

HWY_BEFORE_NAMESPACE();
namespace shardfit::cpu::HWY_NAMESPACE {

// These are defined in device/cpu/quantized_matmul.cpp.
void quantize_input(const op::Linear& linear, const WorkerContext& ctx, Range rows);
void quantized_matmul(const op::Linear& linear, const WorkerContext& ctx);

namespace {

// Each part builds on those above it.
#include "device/cpu/simd-inl.h"

#include "device/cpu/matmul-inl.h"
#include "device/cpu/products-inl.h"
#include "device/cpu/scales-inl.h"

#include "device/cpu/dequantize-inl.h"
#include "device/cpu/panel-inl.h"

#include "device/cpu/rowwise-inl.h"

#include "device/cpu/attention-inl.h"
#include "device/cpu/linear-inl.h"

#include "device/cpu/gemm-inl.h"
#include "device/cpu/per_head_matmul-inl.h"

#include "device/cpu/recurrence-inl.h"

#include "device/cpu/sampling-inl.h"
#include "device/cpu/vector_lanes-inl.h"

constexpr Kernels kernels_with(const char* isa, Extension extension = Extension::none) {
  return {isa,
          HWY_TARGET,
          extension,
          embed,
          norm,
          fake_quant,
          rope,
          binary,
          moe_combine,
          unary,
          gate,
          run_rowwise,
          stage,
          linear,
          attend,
          gemm,
          per_head_matmul,
          causal_conv1d,
          gated_delta_net,
          argmax,
          exponentiate,
          scan};
}

constexpr Kernels kKernels[] = {
#if HWY_TARGET == HWY_AVX3
    kernels_with("avx512_bf16", Extension::bf16), kernels_with("avx512_vnni", Extension::dot),
    kernels_with("avx512")
#elif HWY_TARGET == HWY_AVX2
    kernels_with("avx_vnni", Extension::dot), kernels_with("avx2")
#elif HWY_TARGET == HWY_SSE4
    kernels_with("sse4")
#else
    kernels_with("neon_i8mm", Extension::i8mm), kernels_with("neon_dot", Extension::dot),
    kernels_with("neon")
#endif
};

}  // namespace
}  // namespace shardfit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

#if HWY_ONCE

std::vector<const shardfit::cpu::Kernels*> shardfit::cpu::built_kernels() {
  std::vector<const Kernels*> all;
  const auto add = [&](std::span<const Kernels> sets) {
    for (const Kernels& kernels : sets) all.push_back(&kernels);
  };
#if HWY_TARGETS & HWY_AVX3
  add(N_AVX3::kKernels);
#endif
#if HWY_TARGETS & HWY_AVX2
  add(N_AVX2::kKernels);
#endif
#if HWY_TARGETS & HWY_SSE4
  add(N_SSE4::kKernels);
#endif
#if HWY_TARGETS & HWY_NEON
  add(N_NEON::kKernels);
#endif
  return all;
}

#endif
