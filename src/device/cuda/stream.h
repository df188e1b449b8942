#pragma once

#include <array>
#include <span>

#include "device/cuda/gpu.h"

namespace shardfit::cuda {

/// A stream with its events, and with pinned memory for what passes through it from memory that is
/// not pinned. Its GPU must be selected for every call.
class Stream {
 public:
  Stream(const Gpu& gpu, uint64_t staging_bytes);

  StreamHandle* handle() const { return stream_.get(); }

  /// Marks all that has been queued so far.
  uint64_t record();
  /// Events are reused, so an old mark may stand for a later point, which is only more careful.
  EventHandle* event(uint64_t mark) const { return events_[mark % events_.size()].get(); }
  void await(const Stream& other, uint64_t mark);
  void finish();

  /// Queues a copy between the GPU and pinned memory.
  void copy(const std::byte* from, std::byte* to, uint64_t bytes);
  /// Queues a copy from any host memory. What is not pinned has been read when this returns.
  void send(std::span<const std::byte> from, std::byte* to);
  /// Queues a copy to any host memory, and waits for it unless that is pinned.
  void receive(const std::byte* from, std::span<std::byte> to);

  /// Calls `move` with the bytes done so far, and pinned memory for as many more as fit at once.
  /// It must queue its last use of that memory on this stream.
  template <typename Move>
  void in_stages(uint64_t bytes, const Move& move) {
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

  // The host fills one half while the other travels.
  uint64_t half_bytes_;
  Gpu::Owned<std::byte> staging_;
  std::array<Gpu::Owned<EventHandle>, 2> halves_left_;
  size_t half_ = 0;
  uint64_t half_used_ = 0;
};

}  // namespace shardfit::cuda
