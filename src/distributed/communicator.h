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

  /// Sums floats over the ranks in this rank's tensor-parallel group. Every rank gets a
  /// bit-identical result.
  virtual void all_reduce(const Region& in, const Region& out) = 0;
  virtual void send(int to, const Region& region) = 0;
  virtual void receive(int from, const Region& region) = 0;
  /// Throws a FaultError if this communicator checks its data and has found corruption. All ranks
  /// must call this together.
  virtual void verify() {}
};

/// Returns a communicator that uses the transport. If `is_staged`, the data passes through a buffer
/// on the host, which suits any device. Otherwise the transport accesses the device's memory
/// directly, so the device must be a CPU. The ranks of one job may mix the two kinds.
std::unique_ptr<Communicator> make_host_communicator(Transport& transport, Range group,
                                                     Device& device, bool is_staged);

}  // namespace shardfit
