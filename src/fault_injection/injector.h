// Builds the `FaultInjector` that the `SHARDFIT_FAULT` environment variable describes.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "runtime/env.h"
#include "shardfit/reporter.h"

namespace shardfit::fault_injection {

/// Returns the value of `SHARDFIT_FAULT`, or an empty string if it is unset.
std::string script_from_environment();

/// Returns an injector for the script's faults. The injector must outlive everything that it wraps.
/// Warns if the script names a device that is not among `names`.
std::shared_ptr<FaultInjector> make_injector(std::string_view script,
                                             std::span<const std::string> names,
                                             const Reporter& reporter);

}  // namespace shardfit::fault_injection
