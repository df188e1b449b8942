#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

namespace shardfit {

/// The physical cores that this process may use (affinity and CPU quota respected). Sibling
/// hyperthreads are not counted: they share the units that our kernels already fill.
int usable_cores();

/// The usable cores of each NUMA node that has any. Other functions name a node by its place here.
std::vector<int> numa_node_cores();

/// Which CPUs this process may use, as a list such as "0-3,8".
std::string usable_cpus();
std::string host_name();

/// Both are hints, which a container may forbid: results are the same without them.
void bind_thread_to_node(int node);
void bind_memory_to_node(std::span<std::byte> memory, int node);

}  // namespace shardfit
