#include "api/machine.h"

#include <map>
#include <mutex>

#include "base/error.h"
#include "base/topology.h"
#include "device/cuda/driver.h"
#include "device/cuda/memory.h"

namespace shardfit {
namespace {

// For what a GPU takes only later: graphs, and the cuBLAS kernels of shapes not yet seen.
constexpr uint64_t kGpuMargin = 256 * kMiB;

// Free memory never reads the same twice. A reading stands until the truth is further away than the
// margin of a default budget covers, so that asking for a plan again gives the same plan.
uint64_t steady(const std::string& device, uint64_t now, uint64_t (*slack)(uint64_t earlier)) {
  static std::mutex mutex;
  static std::map<std::string, std::vector<uint64_t>> readings;
  const std::lock_guard lock(mutex);
  for (const uint64_t earlier : readings[device]) {
    if (now + slack(earlier) >= earlier && now <= earlier + slack(earlier)) return earlier;
  }
  return readings[device].emplace_back(now);
}

GpuMemory observe_gpu(int index) {
  const cuda::Driver& driver = cuda::driver();
  if (std::string absence = driver.absence(index); !absence.empty()) return {.absence = absence};
  try {
    const cuda::Memory memory = cuda::measure_memory({driver.runtime, index});
    const uint64_t usable = steady(fmt::format("cuda:{}", index), memory.usable,
                                   [](uint64_t /*earlier*/) { return kGpuMargin / 2; });
    const uint64_t budget = (usable - std::min(usable, kGpuMargin)) / kMiB * kMiB;
    return {.budget = budget,
            .driver_reserve = memory.total - budget,
            .miscomputed = memory.miscomputed};
  } catch (const DeviceLostError&) {
    throw;  // No other GPU would work either.
  } catch (const Error& error) {
    return {.absence = error.what(), .is_faulty = true};
  }
}

std::vector<int> usable_gpus(const Reporter& reporter) {
  const cuda::Driver& driver = cuda::driver();
  if (driver.is_broken) reporter.warn(fmt::format("no GPU is used: {}", driver.trouble));
  std::vector<int> usable;
  for (int index = 0; index < driver.gpus; ++index) {
    const GpuMemory gpu = observe_gpu(index);
    const std::string absence =
        gpu.miscomputed ? "it gives wrong answers in its known-answer test" : gpu.absence;
    if (absence.empty()) {
      usable.push_back(index);
    } else {
      reporter.warn(fmt::format("cuda:{} is not used: {}", index, absence));
    }
  }
  return usable;
}

}  // namespace

Machine observe_machine(const Reporter& reporter) {
  AvailableMemory memory = available_memory();
  memory.bytes = steady("cpu", memory.bytes, [](uint64_t earlier) { return earlier / 32; });
  return {memory, usable_cores(), [reporter] { return usable_gpus(reporter); }, observe_gpu,
          [] { return cuda::driver().gpus; }};
}

}  // namespace shardfit
