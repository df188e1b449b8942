#include "device/cuda/stream.h"

#include <algorithm>

namespace shardfit::cuda {

Stream::Stream(const Gpu& gpu, uint64_t staging_bytes)
    : gpu_(gpu),
      stream_(gpu.make(&Runtime::create_stream, &Runtime::destroy_stream)),
      half_bytes_(staging_bytes / 2),
      staging_(gpu.make(&Runtime::allocate_pinned, &Runtime::release_pinned, staging_bytes)) {
  const auto new_event = [&] { return gpu.make(&Runtime::create_event, &Runtime::destroy_event); };
  std::ranges::generate(events_, new_event);
  std::ranges::generate(halves_left_, new_event);
}

uint64_t Stream::record() {
  gpu_.check(gpu_.runtime->record(event(++marks_), handle()));
  return marks_;
}

void Stream::await(const Stream& other, uint64_t mark) {
  gpu_.check(gpu_.runtime->await(other.event(mark), handle()));
}

void Stream::finish() {
  gpu_.check(gpu_.runtime->finish_stream(handle()));
}

void Stream::copy(const std::byte* from, std::byte* to, uint64_t bytes) {
  gpu_.check(gpu_.runtime->copy(from, to, bytes, handle()));
}

std::span<std::byte> Stream::stage(uint64_t bytes) {
  bytes = std::min(bytes, half_bytes_);
  if (half_used_ + bytes > half_bytes_) {
    gpu_.check(gpu_.runtime->record(halves_left_[half_].get(), handle()));
    half_ = 1 - half_;
    half_used_ = 0;
    gpu_.check(gpu_.runtime->finish_event(halves_left_[half_].get()));
  }
  const std::span<std::byte> staged(staging_.get() + half_ * half_bytes_ + half_used_, bytes);
  half_used_ += round_up(bytes, 64);
  return staged;
}

}  // namespace shardfit::cuda
