// Synchronous helpers on top of the asynchronous device interface.
#pragma once

#include <span>

#include "device/device.h"

namespace shardfit {

/// Copies to the start of `to` and waits, so `from` may be short-lived memory.
template <typename T>
void upload_sync(Device& device, std::span<T> from, const Region& to) {
  device.upload(std::as_bytes(from), to.part(0, from.size_bytes()));
  device.record(Queue::compute).wait();
}

/// Copies from the start of `from` and waits.
template <typename T>
void download_sync(Device& device, const Region& from, std::span<T> to) {
  device.download(from.part(0, to.size_bytes()), std::as_writable_bytes(to));
  device.record(Queue::compute).wait();
}

/// Waits for all queued work and ignores errors. Call this before destroying any of the devices,
/// because one device's queued work may use another's memory. Null devices are skipped.
inline void drain(std::span<const std::unique_ptr<Device>> devices) noexcept {
  for (const auto& device : devices) {
    for (const Queue queue : {Queue::copy, Queue::compute}) {
      try {
        if (device) device->record(queue).wait();
      } catch (const std::exception&) {
        continue;  // An earlier wait reported the error, or it no longer matters.
      }
    }
  }
}

}  // namespace shardfit
