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
  // `doctor` reports no speed for a device or link that failed.
  const auto is_timed = [](const JsonField& entry, const char* speed) {
    return entry["ok"].boolean_or(true) || entry[speed].given();
  };
  const auto entries = [&](const char* key) {
    return document[key].given() ? document[key].items() : std::vector<JsonField>();
  };
  const JsonField network = document["network_bytes_per_second"];
  if (!document["devices"].given() && !document["links"].given() && !network.given()) {
    document.reject("needs 'devices', 'links' or 'network_bytes_per_second'");
  }
  if (network.given()) network_bytes_per_second_ = rate(network);
  if (const JsonField disk = document["disk"]; disk.given())
    disk_bytes_per_second_ = rate(disk["read_bytes_per_second"]);
  for (const JsonField& device : entries("devices")) {
    if (!is_timed(device, "read_bytes_per_second")) continue;
    const double read = rate(device["read_bytes_per_second"]);
    if (is_disk(device["name"].string())) {
      disk_bytes_per_second_ = read;
      continue;
    }
    DeviceName name = name_in(device["name"]);
    if (device["shares_cores"].boolean_or(false)) name = {name.kind};
    speeds_[name] = {read, rate(device["flops"])};
  }
  for (const JsonField& link : entries("links")) {
    if (!is_timed(link, "bytes_per_second")) continue;
    links_[{name_in(link["from"]), name_in(link["to"])}] = rate(link["bytes_per_second"]);
  }
}

DeviceSpeed Hardware::speed(const DeviceName& device, int threads) const {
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

LinkSpeed Hardware::link_between(const RankResources& from, const RankResources& to) const {
  if (from.host != to.host) return {100e-6, network_bytes_per_second_};
  const bool on_host = from.device.name.is_host() && to.device.name.is_host();
  return {on_host ? 3e-6 : 20e-6, link_bytes_per_second(from.device.name, to.device.name)};
}

Hardware Hardware::with_page_cache(int threads) const {
  Hardware seen = *this;
  seen.disk_bytes_per_second_ = speed({}, threads).read_bytes_per_second / 2;
  return seen;
}

Hardware Hardware::with_host_share(const DeviceName& share, int local_ranks, int threads) const {
  Hardware seen = *this;
  const DeviceSpeed whole = speed(share, threads);
  seen.speeds_.try_emplace(
      share, DeviceSpeed{whole.read_bytes_per_second / local_ranks, whole.flops / local_ranks});
  return seen;
}

}  // namespace shardfit
