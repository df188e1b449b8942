// The CUDA device's `Program`, which replays decode steps as CUDA graphs.

#pragma once

#include <vector>

#include "device/cuda/launcher.h"
#include "device/device.h"

namespace shardfit::cuda {

/// A list of fused ops. The first call of each small size is captured as a CUDA graph, which later
/// calls of that size replay.
class GpuProgram final : public Program {
 public:
  GpuProgram(const std::vector<Op>& ops, const CallRegions& regions);

  void run(const Gpu& gpu, Stream& stream, BlasHandle* blas, const Launch& sizes);

 private:
  struct CapturedGraph {
    Launch sizes;
    Gpu::Owned<GraphHandle> handle;
  };

  void launch_all(const Launcher& launcher) const;
  GraphHandle* graph_for(const Launcher& launcher);

  std::vector<FusedOp> fused_ops_;
  CallRegions regions_;
  bool uses_graphs_;
  std::vector<CapturedGraph> graphs_;
};

}  // namespace shardfit::cuda
