// Helpers for tests that run on real GPUs or on the shim.

#pragma once

#include "device/cuda/cuda_device.h"
#include "device/cuda/driver.h"
#include "device/regions.h"
#include "runtime/executor_helpers.h"

namespace shardfit::test {

/// A tiny MoE model. Its sliding window is short enough for the KV cache to use a ring of pages.
const TinyShape kMoeShape{.hidden = 32,
                          .ffn = 48,
                          .layers = 2,
                          .vocabulary = 90,
                          .more_config = {{"sliding_window", 7}},
                          .experts = 5};

inline cuda::Gpu gpu(int index = 0) {
  return {cuda::driver().runtime, index % cuda::driver().gpus};
}

inline std::unique_ptr<Device> open_gpu(int index = 0) {
  return make_cuda_device(gpu(index), std::make_shared<ThreadPool>(1));
}

/// Places the whole model at `everything`. Devices 0 and 1 are GPUs, or the same GPU if there is
/// only one. Device 2 is the CPU, and device 3 is `reference`.
inline Placement on_gpus(const Graph& model, const UnitPlacement& everything = {0}) {
  Placement placement = one_device(model);
  placement.devices = {{{DeviceKind::cuda, gpu(0).index}},
                       {{DeviceKind::cuda, gpu(1).index}},
                       {{DeviceKind::cpu}},
                       {{DeviceKind::reference}}};
  placement.config.gpu_workspace = full_speed_gpu_workspace(model, placement.config);
  std::ranges::fill(placement.units, everything);
  return placement;
}

/// The logits of a prompt's last token, and of a few decode steps after it.
inline Logits prompt_and_answer(Executor& executor, int64_t prompt = 18, int64_t answer = 3) {
  Logits logits = run(executor, prompt, prompt - 1);
  for (int64_t position = prompt; position < prompt + answer; ++position) {
    executor.forward(std::vector{token_at(0, position)});
    append_logits(executor, 0, logits);
  }
  return logits;
}

}  // namespace shardfit::test
