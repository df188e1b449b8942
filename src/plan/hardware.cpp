#include "plan/hardware.h"

#include <algorithm>

namespace shardfit {
namespace {

double rate(const JsonField& field) {
  if (field.number() < 1) field.reject("must be at least 1");
  return field.number();
}

}  // namespace

Hardware::Hardware(const JsonField& document) {
  const auto name_in = [](const JsonField& field) {
    return DeviceName::parse(field.string(), field.where());
  };
  for (const JsonField& device : document["devices"].items()) {
    const double read = rate(device["read_bytes_per_second"]);
    if (device["name"].string() == kDisk) {
      disk_bytes_per_second_ = read;
    } else {
      speeds_[name_in(device["name"])] = {read, rate(device["flops"])};
    }
  }
  if (!document["links"].given()) return;
  for (const JsonField& link : document["links"].items()) {
    links_[{name_in(link["from"]), name_in(link["to"])}] = rate(link["bytes_per_second"]);
  }
}

Speed Hardware::speed(const DeviceName& device, int threads) const {
  // Shares of the host take turns on all of its cores, so each is as fast as the whole.
  for (const DeviceName& name : {device, DeviceName{device.kind}}) {
    if (const auto found = speeds_.find(name); found != speeds_.end()) return found->second;
  }
  if (device.kind == DeviceKind::cuda) return {800e9, 100e12};
  if (device.kind == DeviceKind::reference) return {1e9, 1e9};
  return {std::min(12e9 * threads, 80e9), std::min(80e9 * threads, 3e12)};
}

double Hardware::link_bytes_per_second(const DeviceName& from, const DeviceName& to) const {
  const auto found = links_.find({from, to});
  return found == links_.end() ? 20e9 : found->second;
}

}  // namespace shardfit
