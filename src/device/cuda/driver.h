// Finds and loads the CUDA plug-in, and reports which GPUs are usable.

#pragma once

#include <string>

#include "device/cuda/runtime.h"

namespace shardfit::cuda {

/// The CUDA plug-in, and the GPUs that it sees.
struct Driver {
  Runtime* runtime = nullptr;
  int gpus = 0;
  std::string problem;  ///< Why there are no GPUs, if there are none.
  /// NVIDIA's driver is installed but unusable, which the user should be told.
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

/// Returns this process's driver, which the first call opens. The plug-in comes from
/// `SHARDFIT_CUDA_PLUGIN`, or else from beside the program if NVIDIA's driver is installed.
const Driver& driver();

}  // namespace shardfit::cuda
