// Wrappers for devices and communicators that inject faults. Each wrapper acts on the triggers that
// concern it, and forwards everything else.
#pragma once

#include <memory>
#include <vector>

#include "drill/script.h"
#include "runtime/env.h"

namespace shardfit::drill {

/// Any device that copies from this device must be wrapped too.
std::unique_ptr<Device> make_faulty_device(std::unique_ptr<Device> device, const DeviceName& name,
                                           const std::vector<Cue>& cues);
/// All ranks must be given the same triggers.
std::unique_ptr<Communicator> make_faulty_link(std::unique_ptr<Communicator> link,
                                               const RankContext& post,
                                               const std::vector<Cue>& cues);

}  // namespace shardfit::drill
