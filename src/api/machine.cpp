#include "api/machine.h"

#include <malloc.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <map>
#include <mutex>

#include "base/error.h"
#include "base/file.h"
#include "base/strings.h"
#include "base/topology.h"
#include "device/cuda/driver.h"
#include "device/cuda/memory.h"
#include "shardfit/size.h"

namespace shardfit {
namespace {

// Reserved for what a GPU allocates later: CUDA graphs, and cuBLAS kernels for new shapes.
constexpr uint64_t kGpuMargin = 256 * kMiB;

// Free memory never reads the same twice, but planning twice should give the same plan. An earlier
// reading is reused while it is within `slack`, which the margin of a default budget covers.
uint64_t stable_reading(const std::string& device, uint64_t now,
                        uint64_t (*slack)(uint64_t earlier)) {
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
  if (std::string why_unavailable = driver.why_unavailable(index); !why_unavailable.empty())
    return {.why_unavailable = why_unavailable};
  try {
    const cuda::Memory memory = cuda::measure_memory({driver.runtime, index});
    const uint64_t usable = stable_reading(fmt::format("cuda:{}", index), memory.usable,
                                           [](uint64_t /*earlier*/) { return kGpuMargin / 2; });
    const uint64_t budget = (usable - std::min(usable, kGpuMargin)) / kMiB * kMiB;
    return {.budget = budget,
            .driver_reserve = memory.total - budget,
            .failed_self_test = memory.miscomputed};
  } catch (const DeviceLostError&) {
    throw;  // No other GPU would work either.
  } catch (const Error& error) {
    return {.why_unavailable = error.what(), .is_faulty = true};
  }
}

std::vector<int> usable_gpus(const Reporter& reporter) {
  const cuda::Driver& driver = cuda::driver();
  if (driver.is_broken) reporter.warn(fmt::format("no GPU is used: {}", driver.problem));
  std::vector<int> usable;
  for (int index = 0; index < driver.gpus; ++index) {
    const GpuMemory gpu = observe_gpu(index);
    const std::string why_unavailable = gpu.failed_self_test
                                            ? "it gives wrong answers in its known-answer test"
                                            : gpu.why_unavailable;
    if (why_unavailable.empty()) {
      usable.push_back(index);
    } else {
      reporter.warn(fmt::format("cuda:{} is not used: {}", index, why_unavailable));
    }
  }
  return usable;
}

// Each thread reserves a stack, of which it touches little.
uint64_t stack_bytes(int threads) {
  pthread_attr_t defaults;
  size_t bytes = 0;
  ::pthread_attr_init(&defaults);
  ::pthread_attr_getstacksize(&defaults, &bytes);
  ::pthread_attr_destroy(&defaults);
  return bytes * threads;
}

// `ulimit -v` and `ulimit -d` count what is mapped, whether it is touched or not.
void apply_process_limits(AvailableMemory& memory, uint64_t untouched_bytes) {
  struct Limit {
    decltype(RLIMIT_AS) resource;
    const char* name;
    size_t statm_column;
  };
  constexpr int kHelperThreads = 4;
  for (const Limit& limit :
       {Limit{RLIMIT_AS, "RLIMIT_AS", 0}, Limit{RLIMIT_DATA, "RLIMIT_DATA", 5}}) {
    rlimit set{};
    if (::getrlimit(limit.resource, &set) != 0 || set.rlim_cur == RLIM_INFINITY) continue;
    const std::string pages = read_file("/proc/self/statm", kKiB);
    const uint64_t used =
        parse_integer(split(pages, ' ').at(limit.statm_column)).value_or(0) * ::getpagesize();
    const uint64_t taken = used + untouched_bytes + stack_bytes(usable_cores() + kHelperThreads);
    const uint64_t room = set.rlim_cur - std::min<uint64_t>(set.rlim_cur, taken);
    // glibc would reserve another 64 MiB for each thread that allocates.
    ::mallopt(M_ARENA_MAX, 1);
    if (room >= memory.bytes) continue;
    memory = {room, fmt::format("{} of {}, {} in use or reserved", limit.name,
                                format_size(set.rlim_cur), format_size(taken))};
  }
}

}  // namespace

Machine observe_machine(const Reporter& reporter, uint64_t untouched_bytes) {
  AvailableMemory memory = available_memory();
  apply_process_limits(memory, untouched_bytes);
  memory.bytes = stable_reading("cpu", memory.bytes, [](uint64_t earlier) { return earlier / 32; });
  return {memory, usable_cores(), [reporter] { return usable_gpus(reporter); }, observe_gpu,
          [] { return cuda::driver().gpus; }};
}

}  // namespace shardfit
