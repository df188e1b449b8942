#include "device/cuda/program.h"

#include <algorithm>

#include "device/cuda/moe.h"
#include "quant/gpu_workspace.h"

namespace shardfit::cuda {
namespace {

// Fewer ops launch just as fast without a graph, and a streamed model has thousands of such
// programs.
constexpr size_t kMinOpsPerGraph = 4;

bool same(const Launch& a, const Launch& b) {
  return a.tokens == b.tokens && a.outputs == b.outputs && a.logits.begin == b.logits.begin &&
         a.logits.end == b.logits.end;
}

bool waits_for_host(const FusedOp& fused, const Region& workspace) {
  const auto* experts = std::get_if<op::MoeFfn>(&fused);
  return experts != nullptr && !can_route_on_gpu(*experts, workspace);
}

}  // namespace

GpuProgram::GpuProgram(const std::vector<Op>& ops, const CallRegions& regions)
    : fused_ops_(fuse(ops)),
      regions_(regions),
      uses_graphs_(fused_ops_.size() >= kMinOpsPerGraph &&
                   std::ranges::none_of(ops, has_own_sizes) &&
                   std::ranges::none_of(fused_ops_, [&](const FusedOp& fused) {
                     return waits_for_host(fused, regions.workspace);
                   })) {}

void GpuProgram::run(const Gpu& gpu, Stream& stream, BlasHandle* blas, const Launch& sizes) {
  const Launcher launcher{gpu, stream, blas, regions_, sizes};
  if (sizes.tokens > gpu::kMaxGemvRows || !uses_graphs_) return launch_all(launcher);
  gpu.check(gpu.runtime->replay(graph_for(launcher), stream.handle()));
}

void GpuProgram::launch_all(const Launcher& launcher) const {
  for (const FusedOp& fused : fused_ops_) std::visit(launcher, fused);
}

GraphHandle* GpuProgram::graph_for(const Launcher& launcher) {
  const auto known = std::ranges::find_if(
      graphs_, [&](const CapturedGraph& graph) { return same(graph.sizes, launcher.sizes); });
  if (known != graphs_.end()) return known->handle.get();

  const Gpu& gpu = launcher.gpu;
  gpu.check(gpu.runtime->begin_capture(launcher.stream.handle()));
  std::exception_ptr error;
  try {
    launch_all(launcher);
  } catch (...) {
    error = std::current_exception();  // The capture must end all the same.
  }
  GraphHandle* handle = nullptr;
  const Status ended = gpu.runtime->end_capture(launcher.stream.handle(), &handle);
  CapturedGraph graph{launcher.sizes, gpu.own(handle, &Runtime::destroy_graph)};
  if (error) std::rethrow_exception(error);
  gpu.check(ended);
  return graphs_.emplace_back(std::move(graph)).handle.get();
}

}  // namespace shardfit::cuda
