// The interface that every backend (reference, cpu, cuda) implements: memory, programs, queues and
// events.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "base/file.h"
#include "device/ops.h"
#include "device/sampling.h"

namespace shardfit {

enum class Queue { compute, copy };

/// The progress of one queue.
class Timeline {
 public:
  virtual ~Timeline() = default;
  /// Blocks until the queue has passed `mark`. Throws the queue's error, if it has one.
  virtual void wait(uint64_t mark) = 0;
};

/// A point in a queue. A default-constructed event is already complete.
struct Event {
  Timeline* timeline = nullptr;
  uint64_t mark = 0;

  void wait() const {
    if (timeline != nullptr) timeline->wait(mark);
  }
};

/// A list of ops that is prepared once and replayed for every forward call.
class Program {
 public:
  virtual ~Program() = default;
};

/// Keeps a range of host memory pinned (page-locked) until this object is destroyed.
class PinnedMemory {
 public:
  virtual ~PinnedMemory() = default;
};

/// Samples tokens on the device, so that the logits need not be copied to the host.
class DeviceSampler {
 public:
  virtual ~DeviceSampler() = default;
  /// Samples a token from one row of logits and waits for the result. It overwrites `scores`.
  /// `penalized` lists the tokens under the repetition penalty, without duplicates. `uniform` is a
  /// random number in [0, 1).
  virtual SampleResult sample(const Region& scores, const Region& workspace,
                              const Sampling& sampling, std::span<const TokenId> penalized,
                              double uniform) = 0;
};

/// A device has a compute queue and a copy queue, like two CUDA streams. Each queue runs in order.
/// Work in different queues or on different devices is ordered only by events.
///
/// Methods may return before their work is done, so their arguments must stay alive until a later
/// event has passed. After a failure, the queue skips its remaining work and every later wait
/// throws the error.
class Device {
 public:
  virtual ~Device() = default;

  /// Allocates memory that lives as long as the device. The first `dense_bytes` will be used soon.
  /// The rest must not get physical pages until it is touched.
  virtual Buffer allocate(uint64_t bytes, uint64_t dense_bytes) = 0;
  virtual std::unique_ptr<Program> prepare(std::vector<Op> ops, const CallRegions& call) = 0;
  /// Pins host memory. Returns null if the system refuses; copies then still work, but more slowly.
  virtual std::unique_ptr<PinnedMemory> pin(std::span<std::byte> /*memory*/) {
    return std::make_unique<PinnedMemory>();
  }
  /// Returns null if the host can read the logits directly.
  virtual DeviceSampler* sampler() { return nullptr; }
  /// Returns the real device beneath any wrapper, such as a fault injector.
  virtual Device& backend() { return *this; }

  // These methods use the compute queue.
  virtual void run(Program& program, const Launch& launch) = 0;
  virtual void upload(std::span<const std::byte> from, const Region& to) = 0;
  virtual void download(const Region& from, std::span<std::byte> to) = 0;
  /// Reads a region without computing anything, to measure memory bandwidth.
  virtual void scan(const Region& region) = 0;
  /// Adds `factor` times the region's `checksum` to the uint64 in `total`.
  virtual void add_checksum(const Region& region, uint64_t factor, const Region& total) = 0;

  // These methods use the copy queue.
  virtual void read(const File& file, uint64_t offset, const Region& to) = 0;
  virtual void copy(Device& source, const Region& from, const Region& to) = 0;

  virtual Event record(Queue queue) = 0;
  /// Makes later work on `queue` wait for `event`, which may belong to any device.
  virtual void await(Queue queue, const Event& event) = 0;
};

}  // namespace shardfit
