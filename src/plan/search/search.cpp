#include "plan/search/search.h"

#include <algorithm>
#include <array>
#include <bit>
#include <set>
#include <span>

#include "base/limits.h"
#include "plan/memory/training.h"
#include "plan/parallel/parallel_search.h"
#include "plan/search/bisect.h"

namespace shardfit {
namespace {

// With this many rows, the LM head is compute-bound and not memory-bound.
constexpr int64_t kScoredRows = 48;

/// Returns the configurations to try, from the largest chunk size to the smallest.
std::vector<RuntimeConfig> chunk_configs(const PlacementProblem& problem) {
  RuntimeConfig config = problem.config;
  const int64_t largest = std::min(problem.max_chunk_tokens, config.context * config.batch);
  const int64_t least = std::min(largest, problem.min_chunk_tokens);
  const int64_t rows = problem.scoring
                           ? kScoredRows
                           : std::min(kScoredRows, config.batch * (config.max_draft_tokens + 1));
  std::vector<RuntimeConfig> configs;
  for (int64_t chunk = largest; chunk >= least;
       chunk = static_cast<int64_t>(std::bit_ceil<uint64_t>(chunk) / 2)) {
    config.chunk_tokens = chunk;
    config.logit_rows = std::min(chunk, std::max(rows, config.batch));
    configs.push_back(config);
  }
  return configs;
}

/// Tries fill strategies at every chunk size, and keeps the fastest placement.
class Search {
 public:
  /// With `min_memory_only`, the search tries only the settings that need the least memory.
  Search(const PlacementProblem& problem, bool min_memory_only)
      : problem_(problem),
        min_memory_only_(min_memory_only),
        cost_(*problem.model, *problem.hardware) {
    const bool has_gpu = !problem.devices.front().name.is_host();
    std::vector<RuntimeConfig> configs =
        problem.config.training ? training_configs(problem.config) : chunk_configs(problem);
    if (min_memory_only) configs = {configs.back()};
    for (RuntimeConfig& config : configs) {
      if (has_gpu) config.gpu_workspace = full_speed_gpu_workspace(*problem.model, config);
      profiles_.emplace_back(*problem.model, config);
    }
  }

  std::optional<Placement> run() {
    try_strategy();
    if (!best_ || !best_->offloads()) return best_;
    if (!problem_.offload) return std::nullopt;
    if (!min_memory_only_) try_streaming_from_host();
    return best_;
  }

 private:
  void try_strategy() {
    if (problem_.strategy == Strategy::given_map) {
      return try_fill_strategy(
          [this](const Packing& empty) { return apply_device_map(empty, problem_.map); }, true);
    }
    const std::vector<int> all = usable(true);
    const std::vector<int> gpus = usable(false);
    if (all.empty()) return;
    const std::vector<int>& primary = gpus.empty() ? all : gpus;
    if (problem_.strategy == Strategy::balanced) try_balanced(primary);
    if (problem_.strategy == Strategy::balanced_low_0) {
      try_balanced({primary.begin() + (primary.size() > 1 ? 1 : 0), primary.end()});
    }
    if (!best_) try_in_memory(in_order(primary));
    if (best_ || !problem_.offload) return;
    std::vector<int> order = in_order(all);
    if (!may_separate_experts(order) && problem_.strategy != Strategy::sequential) {
      gpus_of_last_blocks_.assign(gpus.begin() + 1, gpus.end());
      for (const int gpu : gpus_of_last_blocks_) std::erase(order, gpu);
    }
    if (primary != all) try_in_memory(order);
    if (!best_) return try_with_disk(order);
    // A token reads only one row of the per-layer embedding. Streaming that embedding from disk can
    // therefore cost less than running a block on the host.
    if (problem_.strategy != Strategy::automatic || !profiles_.front().has_per_layer_embedding)
      return;
    for (const size_t stream_device : candidate_positions(order))
      try_embedding_placements(order, stream_device, fill);
  }

  // transformers can run a split block only if everything before it ran on the same GPU.
  bool may_separate_experts(const std::vector<int>& order) const {
    return !problem_.for_transformers || !profiles_.front().has_experts() ||
           std::ranges::count_if(order, [&](int device) { return !name(device).is_host(); }) < 2;
  }

  // Tests whether a GPU runs the host's blocks faster, even though it must fetch their weights.
  void try_streaming_from_host() {
    const std::vector<int> gpus = usable(false);
    if (gpus.empty()) return;
    const FillStrategy fill_strategy = best_fill_strategy_;
    for (MemoryProfile& profile : profiles_) {
      for (const uint64_t piece : {kGpuPieceBytes, kGpuPieceBytes / 16, 16 * kKiB}) {
        profile.config.piece_bytes = piece;
        for (const size_t position : candidate_positions(gpus)) {
          for (const bool includes_decode : {false, true}) {
            if (problem_.config.training && !includes_decode) continue;
            keep_if_faster(profile, stream_from_host(fill_strategy, profile, problem_.devices,
                                                     gpus[position], includes_decode));
          }
        }
      }
    }
  }

  std::vector<int> usable(bool with_hosts) const {
    std::vector<int> found;
    for (size_t i = 0; i < problem_.devices.size(); ++i) {
      const DeviceBudget& device = problem_.devices[i];
      if (device.bytes > 0 && (with_hosts || !device.name.is_host())) found.push_back(i);
    }
    return found;
  }

  DeviceName name(int device) const { return problem_.devices[device].name; }
  double speed(int device) const {
    return problem_.hardware->speed(name(device), problem_.config.threads).read_bytes_per_second;
  }

  std::vector<int> in_order(std::vector<int> devices) const {
    if (problem_.strategy == Strategy::automatic) {
      std::stable_sort(devices.begin(), devices.end(),
                       [&](int a, int b) { return speed(a) > speed(b); });
    } else if (problem_.strategy == Strategy::balanced_low_0) {
      // The first device takes only what does not fit on the other devices of its kind.
      const auto others_end = std::ranges::find_if(
          devices, [&](int device) { return name(device).kind != name(devices.front()).kind; });
      std::rotate(devices.begin(), devices.begin() + 1, others_end);
    }
    return devices;
  }

  // Returns the positions in `order` worth trying for an embedding, the LM head or a streaming
  // device. There are only a few, however many devices there are.
  std::set<size_t> candidate_positions(const std::vector<int>& order) const {
    const auto device = [&](size_t position) -> const DeviceBudget& {
      return problem_.devices[order[position]];
    };
    std::set<size_t> positions = {0, order.size() - 1};
    size_t largest = 0;
    for (size_t position = 1; position < order.size(); ++position) {
      if (device(position).bytes > device(largest).bytes) largest = position;
      if (device(position).name.kind != device(position - 1).name.kind)
        positions.insert({position - 1, position});
    }
    positions.insert(largest);
    return positions;
  }

  // Returns the placements to try for an embedding or the LM head. Only `auto` separates them from
  // their neighbouring blocks.
  std::vector<UnitPlacement> embedding_candidates(const std::vector<int>& order,
                                                  std::optional<size_t> stream_device) const {
    std::vector<UnitPlacement> candidates = {UnitPlacement{}};
    if (problem_.strategy == Strategy::automatic) {
      for (const size_t position : candidate_positions(order))
        candidates.push_back({order[position]});
    }
    if (stream_device) candidates.push_back({order[*stream_device], true});
    return candidates;
  }

  template <typename Fill>
  void try_embedding_placements(const std::vector<int>& order, std::optional<size_t> stream_device,
                                const Fill& method) {
    const std::vector<UnitPlacement> candidates = embedding_candidates(order, stream_device);
    for (const UnitPlacement embedding : candidates) {
      for (const UnitPlacement lm_head : candidates) {
        for (const UnitPlacement per_layer_embedding :
             std::span(candidates)
                 .first(profiles_.front().has_per_layer_embedding ? candidates.size() : 1)) {
          const FillOptions options{embedding, lm_head, stream_device, INT32_MAX,
                                    per_layer_embedding};
          try_fill_strategy([=](const Packing& empty) { return method(empty, order, options); },
                            stream_device.has_value());
        }
        if (profiles_.front().tied) break;
      }
    }
  }

  void try_fill(const std::vector<int>& order, const FillOptions& options) {
    try_fill_strategy([=](const Packing& empty) { return fill(empty, order, options); },
                      options.stream_device.has_value());
  }

  // This strategy takes priority over whole blocks, and does not compete with them on predicted
  // time. It speeds up attention, which the cost model leaves out.
  void try_experts_last(const std::vector<int>& order, std::optional<size_t> stream_device) {
    if (!profiles_.front().has_experts() || problem_.strategy == Strategy::sequential ||
        !may_separate_experts(order)) {
      return;
    }
    const auto fast = static_cast<size_t>(std::ranges::count_if(order, [&](int device) {
      return name(device).kind == name(order.front()).kind &&
             (problem_.strategy != Strategy::automatic || speed(device) == speed(order.front()));
    }));
    if (fast == order.size() && !stream_device) return;
    try_embedding_placements(order, stream_device,
                             [fast](const auto& empty, const auto& devices, const auto& options) {
                               return fill_experts_last(empty, devices, fast, options);
                             });
  }

  void try_balanced(const std::vector<int>& order) {
    try_fill_strategy([=](const Packing& empty) { return balance(empty, order); }, false);
  }

  void try_in_memory(const std::vector<int>& order) {
    try_experts_last(order, std::nullopt);
    if (best_) return;
    try_embedding_placements(order, std::nullopt, fill);
    if (problem_.strategy == Strategy::automatic) {
      // One device alone may beat a split that starts on another.
      for (const size_t position : candidate_positions(order)) try_fill({order[position]}, {});
    }
    if (best_ || problem_.strategy == Strategy::sequential || !may_separate_experts(order)) return;
    try_fill_strategy([=](const Packing& empty) { return pack(empty, order); }, false);
  }

  void try_with_disk(const std::vector<int>& order) {
    for (const size_t stream_device : candidate_positions(order)) {
      try_experts_last(order, stream_device);
      // `sequential` sends the end of the model to disk. The embedding goes there only if it must.
      if (problem_.strategy == Strategy::sequential) {
        try_fill(order, {UnitPlacement{}, {order[stream_device], true}, stream_device});
      }
    }
    if (best_) return;
    for (const size_t stream_device : candidate_positions(order))
      try_embedding_placements(order, stream_device, fill);
  }

  /// Tries a fill strategy from the largest chunk and piece sizes down. Smaller sizes help only by
  /// freeing memory, so it stops once the placement equals that of the smallest sizes.
  void try_fill_strategy(const FillStrategy& for_the_rest, bool streams) {
    const FillStrategy fill_strategy = [for_the_rest,
                                        gpus = gpus_of_last_blocks_](const Packing& empty) {
      return for_the_rest(with_last_blocks_on(empty, gpus));
    };
    const uint64_t largest = kPieceBytesPerThread * std::max(problem_.config.threads, 2);
    // The last size means the minimum that works, which is one row at a time.
    const std::array<uint64_t, 4> sizes = {largest, largest / 8, 16 * kKiB, kAlignment};
    const auto attempt = [&](MemoryProfile& profile, uint64_t piece) {
      profile.config.piece_bytes = streams ? piece : 0;
      return fill_strategy(Packing(profile, problem_.devices));
    };
    const std::optional<Packing> min_memory = attempt(profiles_.back(), sizes.back());
    if (!min_memory) return;
    if (min_memory_only_) return consider(*min_memory, fill_strategy);
    for (MemoryProfile& profile : profiles_) {
      for (const uint64_t piece : std::span(sizes).first(streams ? sizes.size() : 1)) {
        const std::optional<Packing> found = attempt(profile, piece);
        if (!found) continue;
        consider(*found, fill_strategy);
        if (found->assignment() != min_memory->assignment()) continue;
        // An expert cache benefits from any memory that smaller sizes free.
        if (piece == largest && !(streams && profile.has_experts())) return;
        break;
      }
    }
  }

  void consider(const Packing& found, const FillStrategy& fill_strategy) {
    if (keep_if_faster(found.profile(), found.assignment())) best_fill_strategy_ = fill_strategy;
  }

  bool keep_if_faster(const MemoryProfile& profile, std::optional<Assignment> assignment) {
    if (!assignment) return false;
    Placement placement{profile.config, problem_.devices, std::move(*assignment)};
    placement.size_expert_caches(profile);
    if (placement.has_separate_prefill()) {
      placement.config.least_prefill_tokens = cost_.least_prefill_tokens(placement);
      if (placement.config.least_prefill_tokens > placement.config.chunk_tokens) return false;
    }
    const double seconds = cost_.request_seconds(placement);
    // The margin makes the first of two equal placements win, regardless of rounding error.
    if (best_ && seconds >= best_seconds_ * (1 - 1e-9)) return false;
    best_ = std::move(placement);
    best_seconds_ = seconds;
    return true;
  }

  const PlacementProblem& problem_;
  bool min_memory_only_;
  CostModel cost_;
  std::vector<MemoryProfile> profiles_;
  std::vector<int> gpus_of_last_blocks_;
  std::optional<Placement> best_;
  FillStrategy best_fill_strategy_;
  double best_seconds_ = 0;
};

}  // namespace

std::optional<Placement> search(const PlacementProblem& problem) {
  return Search(problem, false).run();
}

bool has_placement(const PlacementProblem& problem) {
  if (problem.parallel != nullptr) return has_parallel_placement(problem);
  return Search(problem, true).run().has_value();
}

std::optional<int64_t> longest_context(PlacementProblem problem, int64_t least) {
  const int64_t too_long = problem.config.context + 1;
  const auto fits = [&](int64_t context) {
    problem.config.context = context;
    return has_placement(problem);
  };
  if (least >= too_long || !fits(least)) return std::nullopt;
  return bisect(too_long, least, fits);
}

}  // namespace shardfit
