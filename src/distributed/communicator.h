// All-reduce, send and receive between the devices of different ranks.
#pragma once

#include <memory>

#include "device/device.h"
#include "distributed/transport.h"

namespace shardfit {

/// Moves data between one rank's device and the other ranks. Each call is ordered in the device's
/// compute queue, and may return before its work is done.
class Communicator {
 public:
  virtual ~Communicator() = default;

  /// Sums floats over the ranks in this rank's group. Every rank gets a bit-identical result.
  virtual void all_reduce(const Region& in, const Region& out) = 0;
  virtual void send(int to, const Region& region) = 0;
  virtual void receive(int from, const Region& region) = 0;
};

// Both kinds of communicator use the transport, so the ranks of one job may mix them.
/// Returns a communicator for a host device, whose memory the transport accesses directly.
std::unique_ptr<Communicator> make_direct_communicator(Transport& transport, Range group,
                                                       Device& device);
/// Returns a communicator for any device. The data passes through a buffer on the host.
std::unique_ptr<Communicator> make_staged_communicator(Transport& transport, Range group,
                                                       Device& device);

}  // namespace shardfit
