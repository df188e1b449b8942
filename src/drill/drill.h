#pragma once

#include <memory>
#include <span>
#include <string>

#include "runtime/rig.h"
#include "shardfit/reporter.h"

namespace shardfit::drill {

/// What `SHARDFIT_FAULT` holds, which is mostly nothing.
std::string ordered_script();

/// Stages the script's faults on all that it wraps, which it must outlive. It warns of a device
/// that is not among `names`.
std::shared_ptr<Interposer> stage(std::string_view script, std::span<const std::string> names,
                                  const Reporter& reporter);

}  // namespace shardfit::drill
