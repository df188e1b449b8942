// The CUDA device's `Program`, which replays decode steps as CUDA graphs.

#pragma once

#include <algorithm>
#include <vector>

#include "device/cuda/launcher.h"
#include "device/device.h"
#include "quant/gpu_workspace.h"

namespace shardfit::cuda {

/// A list of fused ops. Calls of up to `gpu::kMaxGemvRows` tokens replay a CUDA graph. Each
/// `Launch` size has its own graph, which is captured on first use.
class GpuProgram final : public Program {
 public:
  GpuProgram(const std::vector<Op>& ops, const CallRegions& regions)
      : fused_ops_(fuse(ops)), regions_(regions) {
    const auto waits_for_host = [&](const Op& operation) {
      const auto* moe = std::get_if<op::MoeFfn>(&operation);
      return moe != nullptr && !can_route_on_gpu(*moe, regions.workspace);
    };
    uses_graphs_ = fused_ops_.size() >= kMinOpsPerGraph &&
                   std::ranges::none_of(ops, has_own_sizes) &&
                   std::ranges::none_of(ops, waits_for_host);
  }

  void run(const Gpu& gpu, Stream& stream, BlasHandle* blas, const Launch& sizes) {
    const Launcher launcher{gpu, stream, blas, regions_, sizes};
    if (sizes.tokens > gpu::kMaxGemvRows || !uses_graphs_) return launcher.launch_all(fused_ops_);
    const auto known = std::ranges::find(graphs_, sizes, &CapturedGraph::sizes);
    const CapturedGraph& graph = known == graphs_.end() ? capture(launcher) : *known;
    gpu.check(gpu.runtime->replay(graph.handle.get(), stream.handle()));
  }

 private:
  // A program with fewer ops is not captured, because it launches just as fast without a graph. A
  // model with streamed weights has thousands of such programs.
  static constexpr size_t kMinOpsPerGraph = 4;

  struct CapturedGraph {
    Launch sizes;
    Gpu::Owned<GraphHandle> handle;
  };

  const CapturedGraph& capture(const Launcher& launcher) {
    const Gpu& gpu = launcher.gpu;
    StreamHandle* stream = launcher.stream.handle();
    gpu.check(gpu.runtime->begin_capture(stream));
    try {
      launcher.launch_all(fused_ops_);
    } catch (...) {
      // The capture must end all the same, but the first error is the one to report.
      GraphHandle* partial = nullptr;
      if (gpu.runtime->end_capture(stream, &partial).ok()) {
        static_cast<void>(gpu.runtime->destroy_graph(partial));
      }
      throw;
    }
    return graphs_.emplace_back(CapturedGraph{
        launcher.sizes, gpu.make(&Runtime::end_capture, &Runtime::destroy_graph, stream)});
  }

  std::vector<FusedOp> fused_ops_;
  CallRegions regions_;
  bool uses_graphs_ = false;
  std::vector<CapturedGraph> graphs_;
};

}  // namespace shardfit::cuda
