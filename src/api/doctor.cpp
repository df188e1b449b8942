// Implements `doctor`, which tests the machine's devices and links and reports its limits.

#include "shardfit/doctor.h"

#include "api/machine.h"
#include "base/error.h"
#include "base/topology.h"
#include "compress/calibration/blas.h"
#include "device/cpu/isa.h"
#include "device/cuda/driver.h"
#include "distributed/mpi/mpi_transport.h"
#include "distributed/nccl/nccl_communicator.h"
#include "fault_injection/injector.h"
#include "health/checkup.h"
#include "plan/parallel/rank_resources.h"
#include "runtime/open_devices.h"

namespace shardfit {
namespace {

// The planner skips a GPU that fails when it is measured, but `doctor` must test exactly those.
Machine with_faulty_gpus(Machine machine, const Reporter& reporter) {
  machine.usable_gpus = [reporter] {
    std::vector<int> present;
    for (int index = 0; index < cuda::driver().gpus; ++index) {
      const std::string why_unavailable = cuda::driver().why_unavailable(index);
      if (why_unavailable.empty()) {
        present.push_back(index);
      } else {
        reporter.warn(fmt::format("cuda:{} is not tested: {}", index, why_unavailable));
      }
    }
    return present;
  };
  machine.gpu = [measure = machine.gpu](int index) {
    try {
      GpuMemory memory = measure(index);
      if (!memory.is_faulty) return memory;
    } catch (const DeviceLostError&) {  // NOLINT(bugprone-empty-catch): its test meets it again.
    }
    return GpuMemory{.budget = kMiB};
  };
  return machine;
}

std::string or_available(const std::string& why_unavailable) {
  return why_unavailable.empty() ? "available" : why_unavailable;
}

}  // namespace

Checkup doctor(const PlacementOptions& options, const Reporter& reporter) {
  const Machine machine = with_faulty_gpus(observe_machine(reporter), reporter);
  Placement named{.devices = select_devices(options, machine, 0)};
  check_devices_exist(named);
  std::erase_if(named.devices, [](const DeviceBudget& device) {
    return device.bytes == 0 && device.source == kGivenBudget;
  });
  std::vector<std::string> names;
  names.reserve(named.devices.size());
  for (const DeviceBudget& device : named.devices) names.push_back(device.name.text());
  const RuntimeEnv env{
      &cpu::choose_kernels(reporter),
      {},
      fault_injection::make_injector(fault_injection::script_from_environment(), names, reporter)};

  Checkup checkup = run_checkup(named.devices, process_threads(options, machine), env);
  const cuda::Driver& driver = cuda::driver();
  checkup.limits = {.memory_bytes = machine.memory.bytes,
                    .memory_source = machine.memory.source,
                    .cores = machine.cores,
                    .cpu_quota = cpu_quota(),
                    .numa_nodes = static_cast<int>(numa_node_cores().size()),
                    .instruction_set = env.kernels->isa,
                    .driver = driver.summary(),
                    .nccl = driver.gpus == 0 ? "not tried, as there is no GPU"
                                             : or_available(nccl::unavailable_reason()),
                    .mpi = or_available(mpi::unavailable_reason()),
                    .blas = blas::summary()};
  return checkup;
}

}  // namespace shardfit
