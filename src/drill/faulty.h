#pragma once

#include <memory>
#include <vector>

#include "drill/script.h"
#include "runtime/rig.h"

/// Wrappers that act on those of the cues that concern them, and pass all else on.
namespace shardfit::drill {

/// A device that copies from this one must be wrapped too.
std::unique_ptr<Device> make_faulty_device(std::unique_ptr<Device> device, const DeviceName& name,
                                           const std::vector<Cue>& cues);
/// All ranks must be given the same cues.
std::unique_ptr<Link> make_faulty_link(std::unique_ptr<Link> link, const Post& post,
                                       const std::vector<Cue>& cues);

}  // namespace shardfit::drill
