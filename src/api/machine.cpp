#include "api/machine.h"

#include <mutex>

#include "base/topology.h"

namespace shardfit {

// Free memory never reads the same twice. A reading stands until the truth is 3% away, which the
// margin of a default budget covers, so that asking for a plan again gives the same plan.
Machine observe_machine() {
  static std::mutex mutex;
  static std::vector<AvailableMemory> readings;
  const AvailableMemory now = available_memory();
  const std::lock_guard lock(mutex);
  for (const AvailableMemory& earlier : readings) {
    const uint64_t slack = earlier.bytes / 32;
    if (now.bytes + slack >= earlier.bytes && now.bytes <= earlier.bytes + slack) {
      return {earlier, usable_cores()};
    }
  }
  readings.push_back(now);
  return {now, usable_cores()};
}

}  // namespace shardfit
