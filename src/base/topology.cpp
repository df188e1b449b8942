#include "base/topology.h"

#include <hwloc.h>
#include <sys/utsname.h>

#include <algorithm>

#include "base/cgroup.h"
#include "base/error.h"

namespace shardfit {
namespace {

class Topology {
 public:
  Topology() {
    if (hwloc_topology_init(&handle_) != 0) fail<IoError>("hwloc cannot start");
    hwloc_topology_set_cache_types_filter(handle_, HWLOC_TYPE_FILTER_KEEP_NONE);
    if (hwloc_topology_load(handle_) != 0) {
      hwloc_topology_destroy(handle_);
      fail<IoError>("hwloc cannot read this machine's topology");
    }
    hwloc_bitmap_t affinity = hwloc_bitmap_alloc();
    if (hwloc_get_cpubind(handle_, affinity, HWLOC_CPUBIND_PROCESS) == 0) {
      hwloc_topology_restrict(handle_, affinity, HWLOC_RESTRICT_FLAG_REMOVE_CPULESS);
    }
    hwloc_bitmap_free(affinity);

    for (hwloc_obj_t node = nullptr;
         (node = hwloc_get_next_obj_by_type(handle_, HWLOC_OBJ_NUMANODE, node)) != nullptr;) {
      if (cores_in(node->cpuset) > 0) nodes_.push_back(node);
    }
  }
  Topology(const Topology&) = delete;
  Topology& operator=(const Topology&) = delete;
  ~Topology() { hwloc_topology_destroy(handle_); }

  hwloc_topology_t handle() const { return handle_; }
  const std::vector<hwloc_obj_t>& nodes() const { return nodes_; }

  int cores_in(hwloc_const_cpuset_t cpus) const {
    const int depth = hwloc_get_type_or_below_depth(handle_, HWLOC_OBJ_CORE);
    return static_cast<int>(hwloc_get_nbobjs_inside_cpuset_by_depth(handle_, cpus, depth));
  }

 private:
  hwloc_topology_t handle_ = nullptr;
  std::vector<hwloc_obj_t> nodes_;
};

const Topology& topology() {
  static const Topology machine;
  return machine;
}

}  // namespace

int usable_cores() {
  const Topology& machine = topology();
  const int cores = machine.cores_in(hwloc_topology_get_topology_cpuset(machine.handle()));
  return std::max(1, std::min(cores, cpu_quota().value_or(cores)));
}

std::vector<int> numa_node_cores() {
  std::vector<int> cores;
  for (hwloc_obj_t node : topology().nodes()) cores.push_back(topology().cores_in(node->cpuset));
  return cores;
}

std::string usable_cpus() {
  const hwloc_const_cpuset_t cpus = hwloc_topology_get_topology_cpuset(topology().handle());
  std::string list(hwloc_bitmap_list_snprintf(nullptr, 0, cpus), ' ');
  hwloc_bitmap_list_snprintf(list.data(), list.size() + 1, cpus);
  return list;
}

std::string host_name() {
  utsname system{};
  ::uname(&system);
  return system.nodename;
}

void bind_thread_to_node(int node) {
  hwloc_set_cpubind(topology().handle(), topology().nodes().at(node)->cpuset, HWLOC_CPUBIND_THREAD);
}

void bind_memory_to_node(std::span<std::byte> memory, int node) {
  hwloc_set_area_membind(topology().handle(), memory.data(), memory.size(),
                         topology().nodes().at(node)->nodeset, HWLOC_MEMBIND_BIND,
                         HWLOC_MEMBIND_BYNODESET);
}

}  // namespace shardfit
