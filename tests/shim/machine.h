// The state of the shim's simulated GPUs. Queued work runs only when the host waits for it, and
// then in any order that streams and events allow, so a missing wait or event gives wrong results.

#pragma once

#include <cuda_runtime.h>

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "control.h"

namespace shim {

using Work = std::function<void()>;

struct StreamQueue;

/// A point in a stream.
struct Mark {
  std::shared_ptr<StreamQueue> queue;
  uint64_t count = 0;

  bool has_passed() const;
};

struct StreamQueue {
  struct Item {
    Work work;
    Mark after;
    bool is_kernel = false;
    int64_t serial = 0;
  };

  int gpu = 0;
  std::deque<Item> items;
  uint64_t finished = 0;
  std::optional<std::vector<Work>> captured;
};

constexpr int kHost = -1;

struct Allocation {
  size_t bytes = 0;
  int gpu = kHost;  ///< Host memory is tracked only while it is pinned.
  bool is_ours = true;
};

struct Machine {
  /// Returns the GPU that owns a whole range, `kHost` if it is pinned, or nothing.
  std::optional<int> owner(const void* memory, size_t bytes) const;
  void push(cudaStream_t stream, StreamQueue::Item item);
  void run_until(const Mark& mark);
  /// Under ASan, only this GPU's memory can be touched from now on.
  void expose(int gpu);
  bool has_kernel_before(int gpu, int64_t later) const;

  template <typename T>
  T* keep(T handle) {
    auto kept = std::make_shared<T>(std::move(handle));
    handles[kept.get()] = kept;
    return kept.get();
  }
  cudaError_t drop(void* handle) {
    if (handles.erase(handle) == 0) abort_on_misuse("a handle is destroyed twice");
    return cudaSuccess;
  }

  std::recursive_mutex mutex;
  Settings settings;
  Counts counts;
  cudaError_t sticky_error = cudaSuccess;
  std::map<const std::byte*, Allocation> allocations;
  std::map<void*, std::shared_ptr<void>> handles;
  std::vector<std::shared_ptr<StreamQueue>> queues;
  std::set<std::pair<int, int>> peers;
  std::map<int, uint64_t> library_bytes;
  int64_t serial = 0;
  int exposed = kHost;
};

Machine& machine();
int& current_gpu();

/// Runs one API call under the machine's lock, unless an injected failure is due, which it returns.
cudaError_t enter(const std::function<cudaError_t(Machine&)>& call);

/// Queues a kernel, or adds it to the capture.
cudaError_t queue_kernel(cudaStream_t stream, Work work);

}  // namespace shim

// NOLINTBEGIN(readability-identifier-naming)
struct CUstream_st {
  std::shared_ptr<shim::StreamQueue> queue;

  shim::Mark end() const { return {queue, queue->finished + queue->items.size()}; }
};

struct CUevent_st {
  int gpu = 0;
  shim::Mark mark;
};

struct CUgraph_st {
  int gpu = 0;
  std::shared_ptr<const std::vector<shim::Work>> kernels;
};

struct CUgraphExec_st : CUgraph_st {};
// NOLINTEND(readability-identifier-naming)
