// All-reduce, send and receive between the devices of different ranks.
#pragma once

#include <memory>

#include "comm/transport.h"
#include "device/device.h"

namespace shardfit {

/// Moves data between one rank's device and the other ranks. Each call is ordered in the device's
/// compute queue, and may return before its work is done.
class Link {
 public:
  virtual ~Link() = default;

  /// Sums floats over the ranks in this rank's group. Every rank gets a bit-identical result.
  virtual void sum(const Region& in, const Region& out) = 0;
  virtual void send(int to, const Region& region) = 0;
  virtual void receive(int from, const Region& region) = 0;
};

// Both kinds of communicator use the transport, so the ranks of one job may mix them.
/// Returns a communicator for a host device, whose memory the transport accesses directly.
std::unique_ptr<Link> make_direct_link(Transport& transport, Range group, Device& device);
/// Returns a communicator for any device. The data passes through a buffer on the host.
std::unique_ptr<Link> make_staged_link(Transport& transport, Range group, Device& device);

}  // namespace shardfit
