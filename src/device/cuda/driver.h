// Finds and loads the CUDA plug-in, and reports which GPUs are usable.

#pragma once

#include <string>

#include "device/cuda/runtime.h"

namespace shardfit::cuda {

struct Driver {
  Runtime* runtime = nullptr;
  int gpus = 0;
  std::string problem;  ///< Why there are no GPUs, if there are none.
  /// True if NVIDIA's driver is installed but unusable. The user should be told about that.
  bool is_broken = false;

  /// Returns why that GPU cannot be used, or an empty string if it can.
  std::string why_unavailable(int gpu) const;
  /// Returns the "CUDA_VISIBLE_DEVICES=..." setting that hides `gpu` and keeps the others.
  std::string visible_devices_without(int gpu) const;
  /// Describes the CUDA version and the number of GPUs, or else the problem.
  std::string summary() const;
};

/// The plug-in is never unloaded.
Driver open_driver(const std::string& path);

/// Returns this process's driver, which the first call opens. `SHARDFIT_CUDA_PLUGIN` sets the
/// plug-in's path. By default, the plug-in beside the program is loaded, but only if NVIDIA's
/// driver is installed.
const Driver& driver();

}  // namespace shardfit::cuda
