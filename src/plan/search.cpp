#include "plan/search.h"

#include <algorithm>
#include <array>
#include <bit>
#include <set>
#include <span>

#include "base/limits.h"
#include "plan/lending.h"
#include "plan/training.h"

namespace shardfit {
namespace {

// With this many rows, the LM head is compute-bound and not memory-bound.
constexpr int64_t kScoredRows = 48;
constexpr uint64_t kPieceBytesPerThread = 1 * kMiB;
// A copy of this size hides the cost of the calls that queue it.
constexpr uint64_t kLentPieceBytes = 32 * kMiB;

/// Returns the configurations to try, from the largest chunk size to the smallest.
std::vector<Sizing> chunk_sizings(const Problem& problem) {
  Sizing sizing = problem.sizing;
  const int64_t largest = std::min(problem.most_chunk_tokens, sizing.context * sizing.batch);
  const int64_t least = std::min(largest, problem.least_chunk_tokens);
  std::vector<Sizing> sizings;
  for (int64_t chunk = largest; chunk >= least;
       chunk = static_cast<int64_t>(std::bit_ceil<uint64_t>(chunk) / 2)) {
    sizing.chunk_tokens = chunk;
    sizing.logit_rows = std::min(chunk, std::max(problem.scoring ? kScoredRows : 1, sizing.batch));
    sizings.push_back(sizing);
  }
  return sizings;
}

/// Tries fill strategies at every chunk size, and keeps the fastest placement.
class Search {
 public:
  /// With `min_memory_only`, the search tries only the settings that need the least memory.
  Search(const Problem& problem, bool leanest_only)
      : problem_(problem), leanest_only_(leanest_only), cost_(*problem.model, *problem.hardware) {
    const bool has_gpu = !problem.devices.front().name.is_host();
    std::vector<Sizing> sizings =
        problem.sizing.training ? training_sizings(problem.sizing) : chunk_sizings(problem);
    if (leanest_only) sizings = {sizings.back()};
    for (Sizing& sizing : sizings) {
      if (has_gpu) sizing.gpu_workspace = useful_gpu_workspace(*problem.model, sizing);
      footprints_.emplace_back(*problem.model, sizing);
    }
  }

  std::optional<Placement> run() {
    problem_.strategy == Strategy::given_map ? try_map() : try_strategy();
    if (!best_ || !best_->offloads()) return best_;
    if (!problem_.offload) return std::nullopt;
    if (!leanest_only_) try_loans();
    return best_;
  }

 private:
  void try_map() {
    try_recipe([this](const Packing& empty) { return follow(empty, problem_.map); }, true);
  }

  void try_strategy() {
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
    if (!may_set_experts_apart(order) && problem_.strategy != Strategy::sequential) {
      gpus_of_last_blocks_.assign(gpus.begin() + 1, gpus.end());
      for (const int gpu : gpus_of_last_blocks_) std::erase(order, gpu);
    }
    if (primary != all) try_in_memory(order);
    if (!best_) return try_with_disk(order);
    // A token reads only one row of the per-layer embedding. Streaming that embedding from disk can
    // therefore cost less than running a block on the host.
    if (problem_.strategy != Strategy::automatic || !footprints_.front().has_second_table) return;
    for (const size_t streamer : notable(order)) try_each_end(order, streamer, fill);
  }

  // transformers can run a split block only if everything before it ran on the same GPU.
  bool may_set_experts_apart(const std::vector<int>& order) const {
    return !problem_.for_transformers || !footprints_.front().has_experts() ||
           std::ranges::count_if(order, [&](int device) { return !name(device).is_host(); }) < 2;
  }

  // Tests whether a GPU runs the host's blocks faster, even though it must fetch their weights.
  void try_loans() {
    const std::vector<int> gpus = usable(false);
    if (gpus.empty()) return;
    const Recipe recipe = best_recipe_;
    for (Footprint& footprint : footprints_) {
      for (const uint64_t piece : {kLentPieceBytes, kLentPieceBytes / 16, 16 * kKiB}) {
        footprint.sizing.piece_bytes = piece;
        for (const size_t turn : notable(gpus)) {
          for (const bool decode_too : {false, true}) {
            if (problem_.sizing.training && !decode_too) continue;
            keep_if_faster(footprint,
                           lend(recipe, footprint, problem_.devices, {gpus[turn], decode_too}));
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
    return problem_.hardware->speed(name(device), problem_.sizing.threads).read_bytes_per_second;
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
  std::set<size_t> notable(const std::vector<int>& order) const {
    const auto device = [&](size_t turn) -> const DeviceBudget& {
      return problem_.devices[order[turn]];
    };
    std::set<size_t> turns = {0, order.size() - 1};
    size_t largest = 0;
    for (size_t turn = 1; turn < order.size(); ++turn) {
      if (device(turn).bytes > device(largest).bytes) largest = turn;
      if (device(turn).name.kind != device(turn - 1).name.kind) turns.insert({turn - 1, turn});
    }
    turns.insert(largest);
    return turns;
  }

  // Returns the placements to try for an embedding or the LM head. Only `auto` separates them from
  // their neighbouring blocks.
  std::vector<Home> end_homes(const std::vector<int>& order, std::optional<size_t> streamer) const {
    std::vector<Home> homes = {Home{}};
    if (problem_.strategy == Strategy::automatic) {
      for (const size_t turn : notable(order)) homes.push_back({order[turn]});
    }
    if (streamer) homes.push_back({order[*streamer], true});
    return homes;
  }

  template <typename Fill>
  void try_each_end(const std::vector<int>& order, std::optional<size_t> streamer,
                    const Fill& method) {
    const std::vector<Home> homes = end_homes(order, streamer);
    for (const Home embedding : homes) {
      for (const Home head : homes) {
        for (const Home table :
             std::span(homes).first(footprints_.front().has_second_table ? homes.size() : 1)) {
          const FillChoice choice{embedding, head, streamer, INT32_MAX, table};
          try_recipe([=](const Packing& empty) { return method(empty, order, choice); },
                     streamer.has_value());
        }
        if (footprints_.front().tied) break;
      }
    }
  }

  void try_fill(const std::vector<int>& order, const FillChoice& choice) {
    try_recipe([=](const Packing& empty) { return fill(empty, order, choice); },
               choice.streamer.has_value());
  }

  // This strategy takes priority over whole blocks, and does not compete with them on predicted
  // time. It speeds up attention, which the cost model leaves out.
  void try_experts_last(const std::vector<int>& order, std::optional<size_t> streamer) {
    if (!footprints_.front().has_experts() || problem_.strategy == Strategy::sequential ||
        !may_set_experts_apart(order)) {
      return;
    }
    const auto fast = static_cast<size_t>(std::ranges::count_if(order, [&](int device) {
      return name(device).kind == name(order.front()).kind &&
             (problem_.strategy != Strategy::automatic || speed(device) == speed(order.front()));
    }));
    if (fast == order.size() && !streamer) return;
    try_each_end(order, streamer,
                 [fast](const auto& empty, const auto& devices, const auto& choice) {
                   return fill_experts_last(empty, devices, fast, choice);
                 });
  }

  void try_balanced(const std::vector<int>& order) {
    try_recipe([=](const Packing& empty) { return balance(empty, order); }, false);
  }

  void try_in_memory(const std::vector<int>& order) {
    try_experts_last(order, std::nullopt);
    if (best_) return;
    try_each_end(order, std::nullopt, fill);
    if (problem_.strategy == Strategy::automatic) {
      // One device alone may beat a split that starts on another.
      for (const size_t turn : notable(order)) try_fill({order[turn]}, {});
    }
    if (best_ || problem_.strategy == Strategy::sequential || !may_set_experts_apart(order)) return;
    try_recipe([=](const Packing& empty) { return pack(empty, order); }, false);
  }

  void try_with_disk(const std::vector<int>& order) {
    for (const size_t streamer : notable(order)) {
      try_experts_last(order, streamer);
      // `sequential` sends the end of the model to disk. The embedding goes there only if it must.
      if (problem_.strategy == Strategy::sequential) {
        try_fill(order, {Home{}, {order[streamer], true}, streamer});
      }
    }
    if (best_) return;
    for (const size_t streamer : notable(order)) try_each_end(order, streamer, fill);
  }

  /// Tries a fill strategy from the largest chunk and piece sizes down. Smaller sizes help only by
  /// freeing memory, so it stops once the placement equals that of the smallest sizes.
  void try_recipe(const Recipe& for_the_rest, bool streams) {
    const Recipe recipe = [for_the_rest, gpus = gpus_of_last_blocks_](const Packing& empty) {
      return for_the_rest(with_last_blocks_on(empty, gpus));
    };
    const uint64_t largest = kPieceBytesPerThread * std::max(problem_.sizing.threads, 2);
    // The last size means the minimum that works, which is one row at a time.
    const std::array<uint64_t, 4> sizes = {largest, largest / 8, 16 * kKiB, kAlignment};
    const auto attempt = [&](Footprint& footprint, uint64_t piece) {
      footprint.sizing.piece_bytes = streams ? piece : 0;
      return recipe(Packing(footprint, problem_.devices));
    };
    const std::optional<Packing> leanest = attempt(footprints_.back(), sizes.back());
    if (!leanest) return;
    if (leanest_only_) return consider(*leanest, recipe);
    for (Footprint& footprint : footprints_) {
      for (const uint64_t piece : std::span(sizes).first(streams ? sizes.size() : 1)) {
        const std::optional<Packing> found = attempt(footprint, piece);
        if (!found) continue;
        consider(*found, recipe);
        if (found->homes() != leanest->homes()) continue;
        // An expert cache benefits from any memory that smaller sizes free.
        if (piece == largest && !(streams && footprint.has_experts())) return;
        break;
      }
    }
  }

  void consider(const Packing& found, const Recipe& recipe) {
    if (keep_if_faster(found.footprint(), found.homes())) best_recipe_ = recipe;
  }

  bool keep_if_faster(const Footprint& footprint, std::optional<Assignment> homes) {
    if (!homes) return false;
    Placement placement{footprint.sizing, problem_.devices, std::move(*homes)};
    placement.size_expert_caches(footprint);
    if (placement.has_two_routes()) {
      placement.sizing.least_prefill_tokens = cost_.least_prefill_tokens(placement);
      if (placement.sizing.least_prefill_tokens > placement.sizing.chunk_tokens) return false;
    }
    const double seconds = cost_.request_seconds(placement);
    // The margin makes the first of two equal placements win, regardless of rounding error.
    if (best_ && seconds >= best_seconds_ * (1 - 1e-9)) return false;
    best_ = std::move(placement);
    best_seconds_ = seconds;
    return true;
  }

  const Problem& problem_;
  bool leanest_only_;
  CostModel cost_;
  std::vector<Footprint> footprints_;
  std::vector<int> gpus_of_last_blocks_;
  std::optional<Placement> best_;
  Recipe best_recipe_;
  double best_seconds_ = 0;
};

}  // namespace

std::optional<Placement> search(const Problem& problem) {
  return Search(problem, false).run();
}

bool has_placement(const Problem& problem) {
  return Search(problem, true).run().has_value();
}

}  // namespace shardfit
