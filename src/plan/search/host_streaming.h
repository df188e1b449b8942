// CPU offload in which the weights stay in host memory but are streamed to a GPU, which computes
// with them.
#pragma once

#include <functional>
#include <optional>

#include "plan/search/packing.h"

namespace shardfit {

/// A way to assign units to devices. It can be run again with other budgets.
using FillStrategy = std::function<std::optional<Packing>(const Packing& empty)>;

/// Which GPU takes over the host's work, and whether it takes decode as well as prefill.
struct HostStreaming {
  int gpu = 0;
  bool includes_decode = false;
};

/// Returns the strategy's assignment, changed so that the host's weights are streamed to a GPU. The
/// GPU gives up as many resident weights as it must to make room for the stream.
std::optional<Assignment> stream_from_host(const FillStrategy& fill_strategy,
                                           const MemoryProfile& profile,
                                           const std::vector<DeviceBudget>& devices,
                                           HostStreaming streaming);

}  // namespace shardfit
