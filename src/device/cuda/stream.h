// A CUDA stream, and the staging of host memory through it.

#pragma once

#include <array>
#include <span>

#include "device/cuda/gpu.h"

namespace shardfit::cuda {

/// A CUDA stream with a pool of events, and a pinned staging buffer for copies to and from pageable
/// memory. The caller must select the stream's GPU before every call.
class Stream {
 public:
  Stream(const Gpu& gpu, uint64_t staging_bytes);

  StreamHandle* handle() const { return stream_.get(); }

  /// Records an event after all work queued so far, and returns its sequence number, or "mark".
  uint64_t record();
  /// Returns the event of a mark. Events are reused, so an old mark may give a newer event. Waiting
  /// for the newer event is still correct.
  EventHandle* event(uint64_t mark) const { return events_[mark % events_.size()].get(); }
  void await(const Stream& other, uint64_t mark) {
    gpu_.check(gpu_.runtime->await(other.event(mark), handle()));
  }
  void launch(const KernelCall& call) { gpu_.check(gpu_.runtime->launch(call, handle())); }

  /// Queues a copy between the GPU and pinned memory.
  void copy(const std::byte* from, std::byte* to, uint64_t bytes) {
    gpu_.check(gpu_.runtime->copy(from, to, bytes, handle()));
  }
  /// Queues a copy from any host memory. If that memory is pageable, the caller may reuse it as
  /// soon as this returns.
  void send(std::span<const std::byte> from, std::byte* to);
  /// Queues a copy to any host memory, and waits for the copy unless that memory is pinned.
  void receive(const std::byte* from, std::span<std::byte> to);

  /// Splits a transfer into chunks that fit the staging buffer. For each chunk it calls `move` with
  /// the bytes done so far and the pinned memory to use. `move` must queue its last use of that
  /// memory on this stream.
  template <typename Move>
  void for_each_staged_chunk(uint64_t bytes, const Move& move) {
    for (uint64_t done = 0; done < bytes;) {
      const std::span<std::byte> staged = stage(bytes - done);
      move(done, staged);
      done += staged.size();
    }
  }

 private:
  bool is_pinned(const std::byte* memory) const;
  std::span<std::byte> stage(uint64_t bytes);

  Gpu gpu_;
  Gpu::Owned<StreamHandle> stream_;
  std::array<Gpu::Owned<EventHandle>, 64> events_;
  uint64_t marks_ = 0;

  // Double buffering: the host fills one half while the other is being copied.
  uint64_t half_bytes_;
  Gpu::Owned<std::byte> staging_;
  std::array<Gpu::Owned<EventHandle>, 2> half_done_;
  size_t half_ = 0;
  uint64_t half_used_ = 0;
};

}  // namespace shardfit::cuda
