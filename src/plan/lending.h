// CPU offload in which the weights stay in host memory but are streamed to a GPU, which computes
// with them.
#pragma once

#include <functional>
#include <optional>

#include "plan/packing.h"

namespace shardfit {

/// A way to assign units to devices. It can be run again with other budgets.
using Recipe = std::function<std::optional<Packing>(const Packing& empty)>;

/// Which GPU takes over the host's work, and whether it takes decode as well as prefill.
struct Loan {
  int gpu = 0;
  bool decode_too = false;
};

/// Returns the strategy's assignment, changed so that the host's weights are streamed to a GPU. The
/// GPU gives up as many resident weights as it must to make room for the stream.
std::optional<Assignment> lend(const Recipe& recipe, const Footprint& footprint,
                               const std::vector<DeviceBudget>& devices, Loan loan);

}  // namespace shardfit
