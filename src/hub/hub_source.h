#pragma once

#include "hub/source.h"

namespace shardfit::hub {

/// Resolves `revision` of the repository `repo`. Both names are already checked.
std::unique_ptr<Source> open_hub_source(const std::string& repo, const std::string& revision,
                                        const Reporter& reporter);

}  // namespace shardfit::hub
