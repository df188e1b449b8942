#include "runtime/open_devices.h"

#include <malloc.h>

#include <algorithm>

#include "base/error.h"
#include "base/topology.h"
#include "device/cpu/cpu_device.h"
#include "device/cpu/isa.h"
#include "device/cuda/cuda_device.h"
#include "device/cuda/driver.h"
#include "device/reference/reference_device.h"
#include "runtime/kernel_use.h"

namespace shardfit {

std::optional<int> numa_node_of(const DeviceName& name) {
  const auto nodes = static_cast<int>(numa_node_cores().size());
  if (name.kind != DeviceKind::cpu || name.index < 0 || nodes < 2) return std::nullopt;
  return name.index % nodes;
}

void check_devices_exist(const Placement& placement) {
  for (const DeviceBudget& device : placement.devices) {
    if (device.name.is_host() || device.bytes == 0) continue;
    const std::string unavailable_reason = cuda::driver().why_unavailable(device.name.index);
    if (unavailable_reason.empty()) continue;
    fail("there is no GPU {} to run on: {}", device.name.text(), unavailable_reason);
  }
}

std::shared_ptr<ThreadPool> DeviceOpener::pool_of(std::optional<int> node) {
  std::shared_ptr<ThreadPool>& pool = pools_[node];
  if (!pool) {
    pool = std::make_shared<ThreadPool>(
        node ? std::min(threads_, numa_node_cores()[*node]) : threads_, [node] {
          if (node) bind_thread_to_node(*node);
        });
  }
  return pool;
}

std::unique_ptr<Device> DeviceOpener::open(const DeviceName& name) {
  const auto open_unwrapped = [&] {
    if (name.kind == DeviceKind::reference) return make_reference_device();
    const std::optional<int> node = numa_node_of(name);
    if (name.kind == DeviceKind::cpu) return make_cpu_device(*env_.kernels, pool_of(node), node);
    return make_cuda_device({cuda::driver().runtime, name.index}, pool_of(node));
  };
  return env_.fault_injector->wrap_device(open_unwrapped(), name);
}

void DeviceOpener::test_kernels(const DeviceName& name, const cuda::KernelUse& use,
                                FaultCollector& findings) {
  const std::unique_ptr<Device> device = open(name);
  const std::string symptom = name.text() + " gives wrong answers in its known-answer test";
  if (name.is_host()) {
    if (!cpu::passes_known_answer_tests(*device, threads_))
      findings.add(miscompute(name.text()), symptom);
  } else if (const char* kernels = cuda::find_wrong_kernels(*device, use)) {
    findings.add(miscompute(name.text()),
                 fmt::format("{} of {} ({} leaves it out)", symptom, kernels,
                             cuda::driver().visible_devices_without(name.index)));
  }
}

void DeviceOpener::test_training(const DeviceName& name, const cuda::KernelUse& use,
                                 FaultCollector& findings) {
  const auto add_ops = [&](OpTest& test) {
    test.gemm({.left = {.transposed = true}, .m = 7, .n = 35, .k = 9, .accumulate = true});
    test.gemm({.right = {.transposed = true}, .m = 7, .n = 35, .k = 9, .batch = 2});
    for (const Matrix& like : use.weights) {
      test.gemm({.m = 3,
                 .n = 64,
                 .k = 5,
                 .weight = Weight{.matrix = {like.encoding, 5, 64, like.scaling}}});
    }
    test.flat_training_ops(35);
    test.row_training_ops(35);
  };
  if (OpTest::error_on(*open(name), {{{0, 1}}, 4 * kKiB * threads_, add_ops}) < 1e-4) return;
  findings.add(miscompute(name.text()),
               name.text() + " gives wrong answers in its known-answer test of gradients");
}

std::vector<std::unique_ptr<Device>> open_devices(const Graph& model, const Placement& placement,
                                                  const RuntimeEnv& env) {
  check_devices_exist(placement);
  DeviceOpener opener(env, placement.config.threads);
  const cuda::KernelUse use = placement.uses_gpu() || placement.config.training
                                  ? kernel_use(model, placement.config)
                                  : cuda::KernelUse();
  FaultCollector findings;
  std::vector<std::unique_ptr<Device>> devices(placement.devices.size());
  for (int i = 0; i < std::ssize(devices); ++i) {
    if (!placement.uses_device(i)) continue;
    const DeviceName& name = placement.devices[i].name;
    if (env.checks.enabled || !name.is_host()) opener.test_kernels(name, use, findings);
    if (env.checks.enabled && placement.config.training) opener.test_training(name, use, findings);
    devices[i] = opener.open(name);
  }
  findings.throw_if_any();
  // Otherwise a later reservation could keep the self-tests' freed pages resident.
  ::malloc_trim(0);
  return devices;
}

}  // namespace shardfit
