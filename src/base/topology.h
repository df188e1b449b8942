// Queries the machine's cores and NUMA nodes through hwloc, and binds threads and memory to nodes.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

namespace shardfit {

/// Returns the number of physical cores that this process may use, given its affinity and CPU
/// quota. Hyperthread siblings are not counted, because one thread of our kernels already saturates
/// a core's execution units.
int usable_cores();

/// Returns the number of usable cores of each NUMA node, omitting nodes with none. A `node`
/// argument below is an index into this list.
std::vector<int> numa_node_cores();

/// Returns the CPUs that this process may use, as a list such as "0-3,8".
std::string usable_cpus();
std::string host_name();

/// Binding is best effort, because a container may forbid it. Results do not depend on binding.
void bind_thread_to_node(int node);
void bind_memory_to_node(std::span<std::byte> memory, int node);

}  // namespace shardfit
