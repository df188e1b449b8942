#pragma once

#include <optional>
#include <vector>

#include "plan/cost.h"
#include "plan/device_map.h"

namespace shardfit {

struct Team;

enum class Strategy { automatic, balanced, balanced_low_0, sequential, given_map };

/// One question for the search, with nothing left open but the placement and its tuning.
struct Problem {
  const Description* model = nullptr;
  const Hardware* hardware = nullptr;
  std::vector<DeviceBudget> devices;
  Strategy strategy = Strategy::automatic;
  DeviceMap map;
  bool offload = true;
  bool scoring = false;
  bool for_transformers = false;
  Sizing sizing;  ///< Up to `threads`; the search chooses the rest.
  int64_t least_chunk_tokens = 1;
  int64_t most_chunk_tokens = 512;
  const Team* team = nullptr;  ///< Then it is a question for `search_team`.
};

/// The fastest placement that the strategy allows. It uses the host beside a GPU only if the GPUs
/// cannot do, and the disk only if memory cannot.
std::optional<Placement> search(const Problem& problem);

/// A quick test. Where it says yes, `search` finds a placement.
bool has_placement(const Problem& problem);

}  // namespace shardfit
