// Kernels that read raw memory: the bandwidth scan and the checksum.

#include "device/checksum.h"
#include "device/cuda/plugin/threads.cuh"

namespace shardfit::cuda {
namespace {

// Stops the compiler from removing the scan's loads.
__device__ volatile uint32_t scan_sink;

constexpr int kScanLoads = 4;

__global__ void scan_memory(const __grid_constant__ call::Scan scan) {
  const auto* words = reinterpret_cast<const uint4*>(scan.memory);
  const auto part = static_cast<int64_t>(scan.bytes / sizeof(uint4) / kScanLoads);
  uint32_t mixed = 0;
  for_each_item(part, [&](int64_t item) {
#pragma unroll
    for (int i = 0; i < kScanLoads; ++i) {
      const uint4 word = __ldcs(words + i * part + item);
      mixed ^= word.x ^ word.y ^ word.z ^ word.w;
    }
  });
  if (mixed == 0x9e3779b9) scan_sink = mixed;
}

__global__ void add_checksum(const __grid_constant__ call::Checksum checksum) {
  const auto bytes = static_cast<int64_t>(checksum.bytes);
  const bool is_aligned = reinterpret_cast<uintptr_t>(checksum.memory) % 4 == 0;
  const int64_t words = is_aligned ? bytes / 4 : 0;
  uint64_t sum = 0;
  for_each_item(words, [&](int64_t i) {
    sum += uint64_t{reinterpret_cast<const uint32_t*>(checksum.memory)[i]} * checksum_weight(i);
  });
  for_each_item(bytes - 4 * words, [&](int64_t i) {
    const int64_t at = 4 * words + i;
    sum += (static_cast<uint64_t>(checksum.memory[at]) << 8 * (at % 4)) * checksum_weight(at / 4);
  });
  sum = warp_reduce(sum, Sum());
  if (lane() != 0) return;
  using Word = unsigned long long;  // NOLINT(google-runtime-int): the type that CUDA adds.
  atomicAdd(reinterpret_cast<Word*>(checksum.total), Word{checksum.factor * sum});
}

}  // namespace

cudaError_t launch(const call::Scan& scan, cudaStream_t stream) {
  const auto items = static_cast<int64_t>(scan.bytes / sizeof(uint4) / kScanLoads);
  return start(scan_memory, grid_for_items(items), stream, scan);
}

cudaError_t launch(const call::Checksum& checksum, cudaStream_t stream) {
  constexpr int64_t kBytesEach = 128;  // Large, so that few warps contend for the total.
  const auto items = ceil_div(static_cast<int64_t>(checksum.bytes), kBytesEach);
  return start(add_checksum, grid_for_items(items), stream, checksum);
}

}  // namespace shardfit::cuda
