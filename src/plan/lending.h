#pragma once

#include <functional>
#include <optional>

#include "plan/packing.h"

namespace shardfit {

/// One way to fill the devices, which can be tried again under other budgets.
using Recipe = std::function<std::optional<Packing>(const Packing& empty)>;

/// What a GPU takes over of the work that a recipe leaves to the host.
struct Loan {
  int gpu = 0;
  bool decode_too = false;
};

/// The recipe's assignment with the host's weights streamed to a GPU. The GPU gives up as many of
/// its own weights as it needs room for.
std::optional<Assignment> lend(const Recipe& recipe, const Footprint& footprint,
                               const std::vector<DeviceBudget>& devices, Loan loan);

}  // namespace shardfit
