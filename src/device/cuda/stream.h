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
  /// Pinned memory for as many of `bytes` as fit at once. The caller must queue its last use on
  /// this stream before asking for more.
  std::span<std::byte> stage(uint64_t bytes);

 private:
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
