#pragma once

#include <string>
#include <vector>

#include "compress/selection.h"

namespace shardfit {

/// Throws an InputError if transformers would refuse the result, or load wrong weights from it.
void check_transformers_loads(const AnyModel& model, const Selection& selection);

/// Where the result is not what the options asked for, and which loaders will not take it.
std::vector<std::string> warnings_for(const AnyModel& model, bool asks_for_head,
                                      const Selection& selection);

}  // namespace shardfit
