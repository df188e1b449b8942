#pragma once

#include <string>

#include "device/cuda/runtime.h"

namespace shardfit::cuda {

/// The plug-in, and the GPUs that it sees.
struct Driver {
  Runtime* runtime = nullptr;
  int gpus = 0;
  std::string trouble;  ///< Why there are none.
  /// Whether NVIDIA's driver is installed but of no use, which its owner will want to hear.
  bool is_broken = false;

  /// Why that GPU cannot be used, or nothing.
  std::string absence(int gpu) const;
  /// "CUDA_VISIBLE_DEVICES=...", for a process that is to see the same GPUs but that one.
  std::string setting_without(int gpu) const;
  /// Its version and its GPUs, or its trouble.
  std::string summary() const;
};

/// Opens the plug-in at `path`, which then stays for the life of the process.
Driver open_driver(const std::string& path);

/// The one of this process, opened at the first call: `SHARDFIT_CUDA_PLUGIN`, or else the plug-in
/// beside the program if NVIDIA's driver is installed.
const Driver& driver();

}  // namespace shardfit::cuda
