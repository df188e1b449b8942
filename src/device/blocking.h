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

}  // namespace shardfit
