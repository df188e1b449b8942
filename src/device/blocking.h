#pragma once

#include <span>

#include "device/device.h"

/// Copies that have ended when they return, so that the host's side may be any short-lived memory.
/// They fill, or read, the start of the region.
namespace shardfit {

template <typename T>
void upload_now(Device& device, std::span<T> from, const Region& to) {
  device.upload(std::as_bytes(from), to.part(0, from.size_bytes()));
  device.record(Queue::compute).wait();
}

template <typename T>
void download_now(Device& device, const Region& from, std::span<T> to) {
  device.download(from.part(0, to.size_bytes()), std::as_writable_bytes(to));
  device.record(Queue::compute).wait();
}

/// Waits for all that was queued, and throws nothing. Queued work points into its owner and into
/// other devices, so this comes before any of them ends. A device may be null.
inline void drain(std::span<const std::unique_ptr<Device>> devices) noexcept {
  for (const auto& device : devices) {
    for (const Queue queue : {Queue::copy, Queue::compute}) {
      try {
        if (device) device->record(queue).wait();
      } catch (const std::exception&) {
        continue;  // It has been reported at an earlier wait, or no longer matters.
      }
    }
  }
}

}  // namespace shardfit
