#include "device/cuda/program.h"

#include <algorithm>

#include "encoding/gpu_workspace.h"

namespace shardfit::cuda {
namespace {

// Fewer are queued as fast one by one, and a streamed model has thousands of such runs.
constexpr size_t kLeastTasksInGraph = 4;

bool same(const Launch& a, const Launch& b) {
  return a.tokens == b.tokens && a.outputs == b.outputs && a.logits.begin == b.logits.begin &&
         a.logits.end == b.logits.end;
}

}  // namespace

void GpuProgram::run(const Gpu& gpu, StreamHandle* stream, BlasHandle* blas, const Launch& sizes) {
  const Launcher launcher{gpu, stream, blas, regions_, sizes};
  if (sizes.tokens > gpu::kDirectRows || tasks_.size() < kLeastTasksInGraph) {
    return launch_all(launcher);
  }
  gpu.check(gpu.runtime->replay(graph_for(launcher), stream));
}

void GpuProgram::launch_all(const Launcher& launcher) const {
  for (const Task& task : tasks_) std::visit(launcher, task);
}

GraphHandle* GpuProgram::graph_for(const Launcher& launcher) {
  const auto known = std::ranges::find_if(
      graphs_, [&](const Graph& graph) { return same(graph.sizes, launcher.sizes); });
  if (known != graphs_.end()) return known->handle.get();

  const Gpu& gpu = launcher.gpu;
  gpu.check(gpu.runtime->begin_capture(launcher.stream));
  std::exception_ptr error;
  try {
    launch_all(launcher);
  } catch (...) {
    error = std::current_exception();  // The capture must end all the same.
  }
  GraphHandle* handle = nullptr;
  const Status ended = gpu.runtime->end_capture(launcher.stream, &handle);
  Graph graph{launcher.sizes, gpu.own(handle, &Runtime::destroy_graph)};
  if (error) std::rethrow_exception(error);
  gpu.check(ended);
  return graphs_.emplace_back(std::move(graph)).handle.get();
}

}  // namespace shardfit::cuda
