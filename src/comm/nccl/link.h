#pragma once

#include <memory>

#include "comm/link.h"
#include "shardfit/reporter.h"

namespace shardfit::nccl {

/// Why the plug-in cannot be used, or nothing.
std::string absence();

/// All ranks call it together, each with its GPU. They all get a link that has answered, or all get
/// null and a warning. A group is a pipeline stage, and its ranks send only to each other and to
/// their places in the next one.
std::unique_ptr<Link> connect(Transport& transport, Range group, Device& gpu,
                              const Reporter& reporter);

}  // namespace shardfit::nccl
