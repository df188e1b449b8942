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
  std::ranges::generate(half_done_, new_event);
}

uint64_t Stream::record() {
  gpu_.check(gpu_.runtime->record(event(++marks_), handle()));
  return marks_;
}

void Stream::send(std::span<const std::byte> from, std::byte* to) {
  if (from.empty()) return;
  if (is_pinned(from.data())) return copy(from.data(), to, from.size());
  for_each_staged_chunk(from.size(), [&](uint64_t done, std::span<std::byte> staged) {
    std::copy_n(&from[done], staged.size(), staged.data());
    copy(staged.data(), to + done, staged.size());
  });
}

void Stream::receive(const std::byte* from, std::span<std::byte> to) {
  if (to.empty()) return;
  if (is_pinned(to.data())) return copy(from, to.data(), to.size());
  for_each_staged_chunk(to.size(), [&](uint64_t done, std::span<std::byte> staged) {
    copy(from + done, staged.data(), staged.size());
    gpu_.check(gpu_.runtime->synchronize_stream(handle()));
    std::ranges::copy(staged, &to[done]);
  });
}

bool Stream::is_pinned(const std::byte* memory) const {
  bool pinned = false;
  gpu_.check(gpu_.runtime->is_pinned(memory, &pinned));
  return pinned;
}

std::span<std::byte> Stream::stage(uint64_t bytes) {
  bytes = std::min(bytes, half_bytes_);
  if (half_used_ + bytes > half_bytes_) {
    gpu_.check(gpu_.runtime->record(half_done_[half_].get(), handle()));
    half_ = 1 - half_;
    half_used_ = 0;
    gpu_.check(gpu_.runtime->synchronize_event(half_done_[half_].get()));
  }
  const std::span<std::byte> staged(staging_.get() + half_ * half_bytes_ + half_used_, bytes);
  half_used_ += round_up(bytes, 64);
  return staged;
}

}  // namespace shardfit::cuda
