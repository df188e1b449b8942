// The communicator for ranks that all run on GPUs, built on the NCCL plug-in.
#pragma once

#include <memory>

#include "distributed/communicator.h"
#include "shardfit/reporter.h"

namespace shardfit::nccl {

/// Returns why the NCCL plug-in cannot be loaded, or an empty string.
std::string unavailable_reason();

/// All ranks must call this together, each with its GPU. Either every rank gets a communicator that
/// has passed a smoke test, or every rank gets null and a warning. `group` holds the ranks of this
/// rank's pipeline stage. A rank sends only within its stage, and to its counterpart in the next
/// stage.
std::unique_ptr<Communicator> connect(Transport& transport, Range group, Device& gpu,
                                      const Reporter& reporter);

}  // namespace shardfit::nccl
