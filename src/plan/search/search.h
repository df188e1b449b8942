// The placement search for one rank. It tries several ways to fill the devices, and keeps the
// fastest.
#pragma once

#include <optional>
#include <vector>

#include "plan/search/cost_model.h"
#include "plan/search/device_map.h"

namespace shardfit {

struct ParallelPlan;

// Streamed weights are read in pieces. These are the preferred sizes of a piece, if memory allows.
// A GPU needs large pieces, to amortize the launch overhead of each copy.
constexpr uint64_t kPieceBytesPerThread = 1 * kMiB;
constexpr uint64_t kGpuPieceBytes = 32 * kMiB;

/// The value of `--device-map`.
enum class Strategy { automatic, balanced, balanced_low_0, sequential, given_map };

/// The input of the search.
struct PlacementProblem {
  const Graph* model = nullptr;
  const Hardware* hardware = nullptr;
  std::vector<DeviceBudget> devices;
  Strategy strategy = Strategy::automatic;
  DeviceMap map;
  bool offload = true;
  bool scoring = false;
  bool for_transformers = false;
  /// The search chooses the chunk size, `piece_bytes`, `gpu_workspace` and `least_prefill_tokens`.
  /// The caller sets the other members.
  RuntimeConfig config;
  int64_t min_chunk_tokens = 1;
  int64_t max_chunk_tokens = 512;
  const ParallelPlan* parallel = nullptr;  ///< If set, the problem is for `search_parallel`.
  uint64_t free_host_bytes = 0;  ///< What the budgets leave of this, the page cache can use.
};

inline PlacementProblem without_offload(PlacementProblem problem) {
  problem.offload = false;
  return problem;
}

/// Returns the fastest placement that the strategy allows. It offloads to the host only if the GPUs
/// are too small, and to the disk only if all memory is too small.
std::optional<Placement> search(const PlacementProblem& problem);

/// Works like `search`, but leaves room on the first GPU for transformers to run the offloaded
/// modules. Adds a message about that room to `notes`.
std::optional<Placement> search_for_transformers(const PlacementProblem& problem,
                                                 std::vector<std::string>& notes);

/// A quick feasibility test. If it returns true, `search` or `search_parallel` finds a placement.
bool has_placement(const PlacementProblem& problem);

/// Returns the longest context length that fits. It searches from `least` up to
/// `problem.config.context`.
std::optional<int64_t> longest_context(PlacementProblem problem, int64_t least);

}  // namespace shardfit
