// Wrappers for devices and communicators that inject faults. Each wrapper acts on the triggers that
// concern it, and forwards everything else.
#pragma once

#include <memory>
#include <vector>

#include "fault_injection/script.h"
#include "runtime/env.h"

namespace shardfit::fault_injection {

/// Any device that copies from this device must be wrapped too.
std::unique_ptr<Device> make_faulty_device(std::unique_ptr<Device> device, const DeviceName& name,
                                           const std::vector<Trigger>& triggers);
/// All ranks must be given the same triggers.
std::unique_ptr<Communicator> make_faulty_communicator(std::unique_ptr<Communicator> communicator,
                                                       const RankContext& context,
                                                       const std::vector<Trigger>& triggers);

}  // namespace shardfit::fault_injection
