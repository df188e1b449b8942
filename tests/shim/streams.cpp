// The shim's CUDA calls for streams, events, kernels and graphs.

#include "machine.h"

using shim::current_gpu;
using shim::enter;
using shim::Machine;

cudaError_t shim::launch(const cudaLaunchConfig_t& config, const void* kernel,
                         std::function<void()> thread) {
  const unsigned threads = config.blockDim.x;
  if (config.gridDim.x == 0 || config.gridDim.x > INT32_MAX || threads == 0 ||
      threads > kMaxThreads || threads % 32 != 0 || config.dynamicSmemBytes > kSharedBytes) {
    return cudaErrorInvalidConfiguration;
  }
  const std::lock_guard lock(shim::machine().mutex);
  ++counts().kernels;
  counts().kernel_functions.insert(kernel);
  return queue_kernel(config.stream, [config, thread = std::move(thread)] {
    run_grid(config.gridDim.x, config.blockDim.x, config.dynamicSmemBytes, thread);
  });
}

// NOLINTBEGIN(readability-identifier-naming)

cudaError_t cudaDeviceSynchronize() {
  return enter([](Machine& state) {
    for (const auto& queue : std::vector(state.queues)) {
      if (queue->gpu == current_gpu()) state.run_until(CUstream_st{queue}.end());
    }
    return cudaSuccess;
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  return enter([&](Machine& state) {
    state.queues.push_back(std::make_shared<shim::StreamQueue>(shim::StreamQueue{current_gpu()}));
    *stream = state.keep(CUstream_st{state.queues.back()});
    return cudaSuccess;
  });
}

// Work that is already queued still runs.
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return enter([&](Machine& state) { return state.drop(stream); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return enter([&](Machine& state) {
    if (stream->queue->captured) shim::abort_on_misuse("a stream is waited for during its capture");
    state.run_until(stream->end());
    return cudaSuccess;
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return enter([&](Machine& state) {
    *event = state.keep(CUevent_st{current_gpu()});
    return cudaSuccess;
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return enter([&](Machine& state) { return state.drop(event); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return enter([&](Machine& /*state*/) {
    if (event->gpu != stream->queue->gpu) return cudaErrorInvalidResourceHandle;
    event->mark = stream->end();
    return cudaSuccess;
  });
}

// The stream waits for the event's current record, even if the event is recorded again later.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return enter([&](Machine& state) {
    state.push(stream, {.after = event->mark});
    return cudaSuccess;
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return enter([&](Machine& state) {
    state.run_until(event->mark);
    return cudaSuccess;
  });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  return enter([&](Machine& /*state*/) {
    stream->queue->captured.emplace();
    return cudaSuccess;
  });
}

// The capture ends even if this fails.
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const std::lock_guard lock(shim::machine().mutex);
  auto kernels = std::make_shared<const std::vector<shim::Work>>(stream->queue->captured.value());
  stream->queue->captured.reset();
  return enter([&](Machine& state) {
    *graph = state.keep(CUgraph_st{stream->queue->gpu, kernels});
    return cudaSuccess;
  });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  return enter([&](Machine& state) {
    *ready = state.keep(CUgraphExec_st{*graph});
    return cudaSuccess;
  });
}

// The graph is destroyed even if this call fails, so the shim itself never causes a leak.
cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  const std::lock_guard lock(shim::machine().mutex);
  shim::machine().drop(graph);
  return enter([](Machine& /*state*/) { return cudaSuccess; });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  return cudaGraphDestroy(graph);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  if (graph->gpu != stream->queue->gpu) return cudaErrorInvalidResourceHandle;
  const std::lock_guard lock(shim::machine().mutex);
  ++shim::counts().replays;
  return shim::queue_kernel(stream, [kernels = graph->kernels] {
    for (const shim::Work& kernel : *kernels) kernel();
  });
}

// NOLINTEND(readability-identifier-naming)
