#include "runtime/open_devices.h"

#include <algorithm>
#include <functional>
#include <map>

#include "base/error.h"
#include "base/overloaded.h"
#include "base/topology.h"
#include "device/cpu/cpu_device.h"
#include "device/cuda/cuda_device.h"
#include "device/cuda/driver.h"
#include "device/cuda/self_test.h"
#include "device/reference/reference_device.h"

namespace shardfit {
namespace {

std::optional<int> node_of(const DeviceName& name) {
  const auto nodes = static_cast<int>(numa_node_cores().size());
  if (name.kind != DeviceKind::cpu || name.index < 0 || nodes < 2) return std::nullopt;
  return name.index % nodes;
}

// The devices of a layer split take turns, so all that lie on one node have all of its cores.
class Pools {
 public:
  explicit Pools(int threads) : threads_(threads), cores_(numa_node_cores()) {}

  std::shared_ptr<ThreadPool> of(std::optional<int> node) {
    std::shared_ptr<ThreadPool>& pool = pools_[node];
    if (!pool) {
      pool =
          std::make_shared<ThreadPool>(node ? std::min(threads_, cores_[*node]) : threads_, [node] {
            if (node) bind_thread_to_node(*node);
          });
    }
    return pool;
  }

 private:
  int threads_;
  std::vector<int> cores_;
  std::map<std::optional<int>, std::shared_ptr<ThreadPool>> pools_;
};

template <typename T, typename Key = std::identity>
void add_once(std::vector<T>& list, const T& item, Key key = {}) {
  if (std::ranges::count(list, std::invoke(key, item), key) == 0) list.push_back(item);
}

Matrix without_size(const Matrix& matrix) {
  return {.encoding = matrix.encoding, .scaling = matrix.scaling};
}

ExpertsCase case_like(const Description& model, const step::Experts& experts) {
  const step::Experts::Projection& gate = experts.projections.front();
  const Parameter& weight = model.parameters[gate.weight];
  return {.gate = without_size(weight.matrix),
          .interleaved = experts.projections.size() == 2,
          .biases = gate.bias.has_value(),
          .gating = experts.gating,
          .rounding = gate.rounds && weight.input ? std::optional(weight.input->format.rounding)
                                                  : std::nullopt};
}

void add_step(const Description& model, const Step& step, cuda::KernelUse& use) {
  const auto add_epilogue = [&](Epilogue epilogue) {
    if (epilogue == Epilogue::gelu_gate) use.gate = epilogue;
  };
  std::visit(
      Overloaded{[&](const step::Embed& embed) { use.embeds_positions |= embed.by_position; },
                 [&](const step::Norm& norm) {
                   use.norm.one_plus |= norm.form.one_plus;
                   use.norm.centred |= norm.form.centred;
                   use.norm_bias |= step.parameters.size() > 1;
                 },
                 [&](const step::Linear& linear) { add_epilogue(linear.epilogue); },
                 [&](const step::Gate& gate) { add_epilogue(gate.function); },
                 [&](const step::Round& round) { add_once(use.roundings, round.rounding); },
                 [&](const step::Rope& rope) {
                   use.attention.unrotated =
                       model.spec.head_dim - model.spec.rotaries[rope.rotary].width();
                 },
                 [&](const step::Attention& attention) {
                   use.attention.soft_cap = std::max(use.attention.soft_cap, attention.soft_cap);
                   use.attention.sinks |= !step.parameters.empty();
                 },
                 [&](const step::Activate& activate) {
                   add_once(use.activations, activate.activation, &Activation::kind);
                 },
                 [&](const step::Route& route) { use.routing = route.routing; },
                 [&](const step::Experts& experts) {
                   add_once(use.experts, case_like(model, experts), &ExpertsCase::gate);
                 },
                 [](const auto& /*other*/) {}},
      step.kind);
}

cuda::KernelUse kernel_use(const Description& model, const Sizing& sizing) {
  cuda::KernelUse use{.weights = {}, .may_round = sizing.may_round};
  for (const Parameter& parameter : model.parameters) {
    add_once(use.weights, without_size(parameter.matrix));
  }
  for (const Unit& unit : model.units) {
    for (const Step& step : unit.steps) add_step(model, step, use);
  }
  for (const KvState& state : model.states) {
    add_once(use.caches, kv_layout(state, sizing), &KvLayout::head_dim);
    use.attention.ring_pages = std::max(use.attention.ring_pages, ring_pages(state, sizing));
  }
  return use;
}

}  // namespace

void bind_thread_to(const DeviceName& device) {
  if (const std::optional<int> node = node_of(device)) bind_thread_to_node(*node);
}

void check_devices_exist(const Placement& placement) {
  for (const DeviceBudget& device : placement.devices) {
    if (device.name.is_host() || device.bytes == 0) continue;
    const std::string absence = cuda::driver().absence(device.name.index);
    if (absence.empty()) continue;
    fail("there is no GPU {} to run on: {}", device.name.text(), absence);
  }
}

std::vector<std::unique_ptr<Device>> open_devices(const Description& model,
                                                  const Placement& placement,
                                                  const cpu::Kernels& kernels) {
  check_devices_exist(placement);
  Pools pools(placement.sizing.threads);
  const auto open = [&](const DeviceName& name) {
    if (name.kind == DeviceKind::reference) return make_reference_device();
    if (name.kind == DeviceKind::cpu) {
      return make_cpu_device(kernels, pools.of(node_of(name)), node_of(name));
    }
    const cuda::Gpu gpu{cuda::driver().runtime, name.index};
    cuda::check_kernels(gpu, kernel_use(model, placement.sizing));
    return make_cuda_device(gpu, pools.of(std::nullopt));
  };
  std::vector<std::unique_ptr<Device>> devices(placement.devices.size());
  for (int i = 0; i < std::ssize(devices); ++i) {
    if (placement.uses_device(i)) devices[i] = open(placement.devices[i].name);
  }
  return devices;
}

}  // namespace shardfit
