#pragma once

#include <memory>

#include "comm/transport.h"
#include "device/device.h"

namespace shardfit {

/// How the values on one rank's device reach the other ranks. Each call takes its turn in the
/// device's compute queue, and may return before its work is done.
class Link {
 public:
  virtual ~Link() = default;

  /// Adds the floats of the ranks in this one's group, and gives each the same bits.
  virtual void sum(const Region& in, const Region& out) = 0;
  virtual void send(int to, const Region& region) = 0;
  virtual void receive(int from, const Region& region) = 0;
};

// Both go through the transport, and the ranks may mix them.
/// For a device of the host, whose memory the transport reads and writes itself.
std::unique_ptr<Link> make_direct_link(Transport& transport, Range group, Device& device);
/// For any device. Its values pass through a buffer on the host.
std::unique_ptr<Link> make_staged_link(Transport& transport, Range group, Device& device);

}  // namespace shardfit
