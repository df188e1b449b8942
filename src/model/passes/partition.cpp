#include "model/passes/partition.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <queue>

namespace shardfit {
namespace {

// The ranks synchronize after attention and after the MLP. Balancing memory through the MLP makes
// both phases uneven, so it is done only if a rank would exceed its fair share by this factor.
constexpr double kTolerableExcess = 1.05;

/// A weight, and the dimension along which it is sharded.
struct SplitWeight {
  const Parameter* parameter = nullptr;
  Dimension dimension;
  int64_t block = 1;  ///< Elements along `dimension` that share a scale.
};

double sum_of(std::span<const double> values) {
  return std::accumulate(values.begin(), values.end(), 0.0);
}

class Partitioner {
 public:
  Partitioner(const Graph& model, std::span<const double> weights)
      : model_(model), weights_(weights), ranks_(static_cast<int>(weights.size())) {}

  UnitSharding run(const PlacementUnit& unit, const std::vector<Split>& splits) {
    // The experts belong to the same block as the previous unit.
    if (!unit.is_experts()) attention_bytes_.assign(ranks_, 0);
    sharding_ = {splits};
    split_weights_.clear();
    for (size_t i = 0; i < unit.nodes.size(); ++i) add_weights(unit.nodes[i], splits[i]);
    for (const Node& node : unit.nodes) {
      if (const auto* attention = std::get_if<node::Attention>(&node.kind)) {
        const LayerState& state = model_.states[attention->state];
        partition_heads(model_.activations[node.output].width / state.value_dim(), state.heads);
      } else if (const auto* delta = std::get_if<node::GatedDeltaNet>(&node.kind)) {
        partition_heads(delta->heads.value_heads, delta->heads.key_heads);
      }
    }
    for (const auto& [axis, along] : split_weights_) {
      if (!sharding_.axes.contains(axis)) sharding_.axes[axis] = partition_axis(axis, along);
    }
    if (unit.is_experts()) choose_expert_split(unit.nodes.front());
    return std::move(sharding_);
  }

 private:
  void add(ParameterId id, bool by_rows) {
    const Parameter& weight = model_.parameters[id];
    const Dimension& dimension = by_rows ? weight.dimensions.front() : weight.dimensions.back();
    const int64_t block = by_rows ? weight.matrix.scaling.block_rows : weight.matrix.scaling.group;
    split_weights_[dimension.axis].push_back(
        {&weight, dimension, block < dimension.size ? block : 1});
  }

  void add_weights(const Node& node, Split split) {
    if (split == Split::none || split == Split::experts) return;
    if (const auto* experts = std::get_if<node::MoeFfn>(&node.kind)) {
      for (const auto& projection : experts->projections) {
        add(projection.weight, &projection != &experts->projections.back());
      }
      return;
    }
    const ParameterId id = node.parameters.front();
    add(id, split != Split::columns);
    if (split == Split::columns && !model_.parameters[id].can_slice_columns()) add(id, true);
  }

  /// Returns the fewest items, of an axis with `total` items, that end on a scale block boundary in
  /// all weights of the axis.
  int64_t common_block(Axis axis, int64_t total) const {
    int64_t common = 1;
    const auto found = split_weights_.find(axis);
    if (found == split_weights_.end()) return common;
    for (const SplitWeight& weight : found->second) {
      const int64_t each = weight.dimension.size / total;
      common = std::min(std::lcm(common, std::lcm(weight.block, each) / each), total);
    }
    return common;
  }

  void partition_heads(int64_t query_heads, int64_t kv_heads) {
    const int64_t group = query_heads / kv_heads;
    Partition queries{query_heads};
    Partition keys{kv_heads};
    if (kv_heads >= ranks_) {
      const int64_t block =
          std::lcm(common_block(Axis::kv_heads, kv_heads),
                   std::lcm(common_block(Axis::query_heads, query_heads), group) / group);
      keys.parts = apportion(kv_heads, ceil_div(kv_heads, block) >= ranks_ ? block : 1, weights_);
      for (const Range& part : keys.parts) queries.parts.push_back(part.scaled(group));
    } else {
      const std::vector<Range> holders = holders_of(kv_heads);
      for (int64_t head = 0; head < kv_heads; ++head) {
        const auto weights = weights_.subspan(holders[head].begin, holders[head].size());
        for (const Range& part : apportion(group, 1, weights)) {
          queries.parts.push_back(part.shifted(head * group));
          keys.parts.push_back({head, part.empty() ? head : head + 1});
        }
      }
    }
    for (const auto& [axis, partition] :
         {std::pair(Axis::query_heads, queries), std::pair(Axis::kv_heads, keys)}) {
      for (int rank = 0; rank < ranks_; ++rank) {
        attention_bytes_[rank] += bytes_per_item(axis, partition.total) *
                                  static_cast<double>(partition.parts[rank].size());
      }
      sharding_.axes[axis] = partition;
    }
  }

  /// Returns a range of ranks for each KV head. The ranges have about equal total weights.
  std::vector<Range> holders_of(int64_t kv_heads) const {
    std::vector<Range> holders;
    for (int64_t begin = 0, left = kv_heads; left > 0; --left) {
      double missing =
          sum_of(weights_.subspan(begin)) / static_cast<double>(left) - weights_[begin];
      int64_t end = begin + 1;
      for (; end <= ranks_ - left && missing >= weights_[end] / 2; ++end) missing -= weights_[end];
      holders.push_back({begin, left == 1 ? ranks_ : end});
      begin = end;
    }
    return holders;
  }

  double bytes_per_item(Axis axis, int64_t total) const {
    const auto found = split_weights_.find(axis);
    if (found == split_weights_.end()) return 0;
    uint64_t bytes = 0;
    for (const SplitWeight& weight : found->second) bytes += weight.parameter->bytes();
    return static_cast<double>(bytes) / static_cast<double>(total);
  }

  Partition partition_axis(Axis axis, const std::vector<SplitWeight>& along) const {
    constexpr int64_t kPreferredGranularity = 32;
    constexpr int64_t kMinPiecesPerRank = 16;  // Enough for even shares.
    int64_t total = along.front().dimension.size;
    for (const SplitWeight& weight : along) total = std::min(total, weight.dimension.size);
    int64_t granularity = common_block(axis, total);
    while (granularity < kPreferredGranularity &&
           total / (2 * granularity) >= kMinPiecesPerRank * ranks_)
      granularity *= 2;
    while (granularity > 1 && ceil_div(total, granularity) < ranks_)
      granularity = granularity % 2 == 0 ? granularity / 2 : 1;

    Partition plain{total, apportion(total, granularity, weights_)};
    if (axis != Axis::ffn) return plain;
    std::vector<double> loads = attention_bytes_;
    for (double& load : loads) load /= bytes_per_item(axis, total);
    const double fair = (sum_of(loads) + static_cast<double>(total)) / sum_of(weights_);
    for (int rank = 0; rank < ranks_; ++rank) {
      const double held = loads[rank] + static_cast<double>(plain.parts[rank].size());
      if (held > kTolerableExcess * fair * weights_[rank]) {
        return {total, apportion(total, granularity, weights_, loads)};
      }
    }
    return plain;
  }

  // If slicing the experts would change their results, each rank gets whole experts instead.
  void choose_expert_split(const Node& node) {
    Split& split = sharding_.splits.front();
    const auto& down = std::get<node::MoeFfn>(node.kind).projections.back();
    const Parameter& weight = model_.parameters[down.weight];
    if (split == Split::rows) {
      const bool quantizes_alike =
          !down.quantizes_input || !weight.input_quant ||
          can_fake_quantize_locally(weight.input_quant->format.quantization,
                                    sharding_.axes[Axis::ffn], weight.matrix.columns);
      if (!weight.can_slice_columns() || !quantizes_alike) split = Split::experts;
    }
    if (split != Split::experts) return;
    sharding_.axes[Axis::expert] = {weight.count(), apportion(weight.count(), 1, weights_)};
  }

  const Graph& model_;
  std::span<const double> weights_;
  int ranks_;
  std::vector<double> attention_bytes_;  // For each rank, in the current block.
  std::map<Axis, std::vector<SplitWeight>> split_weights_;
  UnitSharding sharding_;
};

}  // namespace

int Partition::first_holder() const {
  return static_cast<int>(std::ranges::find_if_not(parts, &Range::empty) - parts.begin());
}

bool Partition::splits_like(const Partition& other, int64_t size) const {
  for (int rank = 0; rank < std::ssize(parts); ++rank) {
    const Range own = of(rank, size);
    const Range theirs = other.of(rank, size);
    if (own != theirs && !(own.empty() && theirs.empty())) return false;
  }
  return true;
}

bool Partition::is_aligned(int64_t size, int64_t multiple) const {
  return std::ranges::all_of(parts, [&](const Range& part) {
    const Range scaled = part.scaled(size / total);
    return part.empty() ||
           (scaled.begin % multiple == 0 && (scaled.end % multiple == 0 || scaled.end == size));
  });
}

bool can_fake_quantize_locally(const ActivationQuant& params, const Partition& partition,
                               int64_t width) {
  return params.scope == ActivationQuant::Scope::fixed ||
         (params.scope == ActivationQuant::Scope::group &&
          partition.is_aligned(width, params.group));
}

std::vector<Range> apportion(int64_t total, int64_t granularity, std::span<const double> weights,
                             std::span<const double> loads) {
  std::vector<int64_t> sizes(weights.size());
  // A rank's relative load with one more piece, and the rank.
  using Candidate = std::pair<double, size_t>;
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
  const auto push_candidate = [&](size_t rank) {
    const double load = loads.empty() ? 0 : loads[rank];
    candidates.emplace((load + static_cast<double>(sizes[rank] + granularity)) / weights[rank],
                       rank);
  };
  for (size_t rank = 0; rank < weights.size(); ++rank) push_candidate(rank);
  for (int64_t given = 0; given < total; given += granularity) {
    const size_t rank = candidates.top().second;
    candidates.pop();
    sizes[rank] += granularity;
    push_candidate(rank);
  }
  std::vector<Range> parts;
  int64_t end = 0;
  for (const int64_t size : sizes) {
    parts.push_back({end, std::min(end + size, total)});
    end = parts.back().end;
  }
  return parts;
}

std::map<int, UnitSharding> partition_units(const Graph& model, const Splits& splits, Range units,
                                            std::span<const double> weights) {
  Partitioner partitioner(model, weights);
  std::map<int, UnitSharding> shardings;
  for (int unit = static_cast<int>(units.begin); unit < units.end; ++unit) {
    shardings[unit] = partitioner.run(model.units[unit], splits[unit]);
  }
  return shardings;
}

}  // namespace shardfit
