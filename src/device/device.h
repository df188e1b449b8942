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
  /// Blocks until the queue has passed `mark`, and throws what has gone wrong on it.
  virtual void wait(uint64_t mark) = 0;
};

/// A point in a queue. The default one has always passed.
struct Event {
  Timeline* timeline = nullptr;
  uint64_t mark = 0;

  void wait() const {
    if (timeline != nullptr) timeline->wait(mark);
  }
};

/// A run of operations, prepared once and replayed for every call.
class Program {
 public:
  virtual ~Program() = default;
};

/// Keeps host memory where a device can reach it without the CPU, for as long as this lasts.
class Pin {
 public:
  virtual ~Pin() = default;
};

/// Sampling where the logits are.
class Picker {
 public:
  virtual ~Picker() = default;
  /// Picks from a row of scores, which it changes, and waits for the result. `penalized` has no
  /// repeats, and `uniform` is a random number from [0, 1).
  virtual Pick pick(const Region& scores, const Region& workspace, const Sampling& sampling,
                    std::span<const TokenId> penalized, double uniform) = 0;
};

/// Two queues, each in order, and ordered against each other and other devices only by events.
/// Calls may return before their work is done, so whatever they were given must last until a later
/// event has passed. A failure skips the rest of its queue and surfaces at every wait from then on.
class Device {
 public:
  virtual ~Device() = default;

  /// Memory that lasts as long as the device. The first `dense_bytes` will all be used soon; the
  /// rest must cost nothing until it is touched.
  virtual Buffer allocate(uint64_t bytes, uint64_t dense_bytes) = 0;
  virtual std::unique_ptr<Program> prepare(std::vector<Op> ops, const CallRegions& call) = 0;
  /// Null if the system refuses. Copies then work all the same, only more slowly.
  virtual std::unique_ptr<Pin> pin(std::span<std::byte> /*memory*/) {
    return std::make_unique<Pin>();
  }
  /// Null where the host reads the logits at no cost.
  virtual Picker* picker() { return nullptr; }
  /// The device that does the work, beneath any wrapper.
  virtual Device& backend() { return *this; }

  // On the compute queue.
  virtual void run(Program& program, const Launch& launch) = 0;
  virtual void upload(std::span<const std::byte> from, const Region& to) = 0;
  virtual void download(const Region& from, std::span<std::byte> to) = 0;
  /// Reads a region and computes nothing, which shows how fast its memory is.
  virtual void scan(const Region& region) = 0;
  /// Adds `factor` times the region's `checksum` to the uint64 in `total`.
  virtual void add_checksum(const Region& region, uint64_t factor, const Region& total) = 0;

  // On the copy queue.
  virtual void read(const File& file, uint64_t offset, const Region& to) = 0;
  virtual void copy(Device& source, const Region& from, const Region& to) = 0;

  virtual Event record(Queue queue) = 0;
  /// Holds back what is queued from now on until `event`, of any device, has passed.
  virtual void await(Queue queue, const Event& event) = 0;
};

}  // namespace shardfit
