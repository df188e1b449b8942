// The `Source` for a repository on the Hugging Face Hub.
#pragma once

#include "hub/source.h"

namespace shardfit::hub {

/// Opens `repo` and resolves `revision` to a commit. The caller must validate both names.
std::unique_ptr<Source> open_hub_source(const std::string& repo, const std::string& revision,
                                        const Reporter& reporter);

}  // namespace shardfit::hub
