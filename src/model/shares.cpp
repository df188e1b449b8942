#include "model/shares.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <queue>

#include "model/cut.h"

namespace shardfit {
namespace {

// The ranks synchronize after attention and after the MLP. Balancing memory through the MLP makes
// both phases uneven, so it is done only if a rank would exceed its fair share by this factor.
constexpr double kTolerableExcess = 1.05;

/// A weight, and the dimension along which it is sharded.
struct CutWeight {
  const Parameter* parameter = nullptr;
  Dimension dimension;
  int64_t block = 1;  ///< Elements along `dimension` that share a scale.
};

CutWeight cut_weight(const Parameter& parameter, bool by_rows) {
  const Dimension& dimension = by_rows ? parameter.dimensions.front() : parameter.dimensions.back();
  const Scaling& scaling = parameter.matrix.scaling;
  const int64_t block = by_rows ? scaling.block_rows : scaling.group;
  return {&parameter, dimension, block < dimension.size ? block : 1};
}

double sum_of(std::span<const double> values) {
  return std::accumulate(values.begin(), values.end(), 0.0);
}

class Sharer {
 public:
  Sharer(const Description& model, std::span<const double> weights)
      : model_(model), weights_(weights), ranks_(static_cast<int>(weights.size())) {}

  UnitShares run(const Unit& unit, const std::vector<Split>& splits) {
    // The experts belong to the same block as the previous unit.
    if (!unit.is_experts()) attention_bytes_.assign(ranks_, 0);
    shares_ = {splits};
    cut_.clear();
    for (size_t i = 0; i < unit.steps.size(); ++i) add_weights(unit.steps[i], splits[i]);
    for (const Step& step : unit.steps) {
      if (const auto* attention = std::get_if<step::Attention>(&step.kind)) {
        const LayerState& state = model_.states[attention->state];
        divide_heads(model_.values[step.output].width / state.value_dim(), state.heads);
      } else if (const auto* delta = std::get_if<step::Delta>(&step.kind)) {
        divide_heads(delta->heads.value_heads, delta->heads.key_heads);
      }
    }
    for (const auto& [axis, along] : cut_) {
      if (!shares_.axes.contains(axis)) shares_.axes[axis] = divide(axis, along);
    }
    if (unit.is_experts()) settle_experts(unit.steps.front());
    return std::move(shares_);
  }

 private:
  void add(ParameterId id, bool by_rows) {
    const CutWeight weight = cut_weight(model_.parameters[id], by_rows);
    cut_[weight.dimension.axis].push_back(weight);
  }

  void add_weights(const Step& step, Split split) {
    if (split == Split::none || split == Split::experts) return;
    if (const auto* experts = std::get_if<step::Experts>(&step.kind)) {
      for (const auto& projection : experts->projections) {
        add(projection.weight, &projection != &experts->projections.back());
      }
      return;
    }
    const ParameterId id = step.parameters.front();
    add(id, split != Split::columns);
    if (split == Split::columns && !can_cut_columns(model_.parameters[id])) add(id, true);
  }

  /// Returns the fewest items, of an axis with `total` items, that end on a scale block boundary in
  /// all weights of the axis.
  int64_t common_block(Axis axis, int64_t total) const {
    int64_t common = 1;
    const auto found = cut_.find(axis);
    if (found == cut_.end()) return common;
    for (const CutWeight& weight : found->second) {
      const int64_t each = weight.dimension.size / total;
      common = std::min(std::lcm(common, std::lcm(weight.block, each) / each), total);
    }
    return common;
  }

  void divide_heads(int64_t query_heads, int64_t kv_heads) {
    const int64_t group = query_heads / kv_heads;
    Division queries{query_heads};
    Division keys{kv_heads};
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
    for (const auto& [axis, division] :
         {std::pair(Axis::query_heads, queries), std::pair(Axis::kv_heads, keys)}) {
      for (int rank = 0; rank < ranks_; ++rank) {
        attention_bytes_[rank] +=
            bytes_of_one(axis, division.total) * static_cast<double>(division.parts[rank].size());
      }
      shares_.axes[axis] = division;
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

  double bytes_of_one(Axis axis, int64_t total) const {
    const auto found = cut_.find(axis);
    if (found == cut_.end()) return 0;
    uint64_t bytes = 0;
    for (const CutWeight& weight : found->second) bytes += weight.parameter->bytes();
    return static_cast<double>(bytes) / static_cast<double>(total);
  }

  Division divide(Axis axis, const std::vector<CutWeight>& along) const {
    constexpr int64_t kWholeVectors = 32;
    constexpr int64_t kUnitsOfARank = 16;  // Enough for even shares.
    int64_t total = along.front().dimension.size;
    for (const CutWeight& weight : along) total = std::min(total, weight.dimension.size);
    int64_t unit = common_block(axis, total);
    while (unit < kWholeVectors && total / (2 * unit) >= kUnitsOfARank * ranks_) unit *= 2;
    while (unit > 1 && ceil_div(total, unit) < ranks_) unit = unit % 2 == 0 ? unit / 2 : 1;

    Division plain{total, apportion(total, unit, weights_)};
    if (axis != Axis::ffn) return plain;
    std::vector<double> loads = attention_bytes_;
    for (double& load : loads) load /= bytes_of_one(axis, total);
    const double fair = (sum_of(loads) + static_cast<double>(total)) / sum_of(weights_);
    for (int rank = 0; rank < ranks_; ++rank) {
      const double held = loads[rank] + static_cast<double>(plain.parts[rank].size());
      if (held > kTolerableExcess * fair * weights_[rank]) {
        return {total, apportion(total, unit, weights_, loads)};
      }
    }
    return plain;
  }

  // If slicing the experts would change their results, each rank gets whole experts instead.
  void settle_experts(const Step& step) {
    Split& split = shares_.splits.front();
    const auto& down = std::get<step::Experts>(step.kind).projections.back();
    const Parameter& weight = model_.parameters[down.weight];
    if (split == Split::rows) {
      const bool rounds_alike = !down.rounds || !weight.input ||
                                rounds_locally(weight.input->format.quantization,
                                               shares_.axes[Axis::ffn], weight.matrix.columns);
      if (!can_cut_columns(weight) || !rounds_alike) split = Split::experts;
    }
    if (split != Split::experts) return;
    shares_.axes[Axis::expert] = {weight.count(), apportion(weight.count(), 1, weights_)};
  }

  const Description& model_;
  std::span<const double> weights_;
  int ranks_;
  std::vector<double> attention_bytes_;  // For each rank, in the current block.
  std::map<Axis, std::vector<CutWeight>> cut_;
  UnitShares shares_;
};

}  // namespace

int Division::first_holder() const {
  return static_cast<int>(std::ranges::find_if_not(parts, &Range::empty) - parts.begin());
}

bool Division::cuts_like(const Division& other, int64_t size) const {
  for (int rank = 0; rank < std::ssize(parts); ++rank) {
    if (of(rank, size) != other.of(rank, size)) return false;
  }
  return true;
}

bool Division::is_aligned(int64_t size, int64_t step) const {
  return std::ranges::all_of(parts, [&](const Range& part) {
    const Range scaled = part.scaled(size / total);
    return part.empty() ||
           (scaled.begin % step == 0 && (scaled.end % step == 0 || scaled.end == size));
  });
}

bool rounds_locally(const ActivationQuant& rounding, const Division& division, int64_t width) {
  return rounding.scope == ActivationQuant::Scope::fixed ||
         (rounding.scope == ActivationQuant::Scope::group &&
          division.is_aligned(width, rounding.group));
}

std::vector<Range> apportion(int64_t total, int64_t unit, std::span<const double> weights,
                             std::span<const double> loads) {
  std::vector<int64_t> sizes(weights.size());
  // A rank's relative load with one more piece, and the rank.
  using Offer = std::pair<double, size_t>;
  std::priority_queue<Offer, std::vector<Offer>, std::greater<>> offers;
  const auto offer = [&](size_t rank) {
    const double load = loads.empty() ? 0 : loads[rank];
    offers.emplace((load + static_cast<double>(sizes[rank] + unit)) / weights[rank], rank);
  };
  for (size_t rank = 0; rank < weights.size(); ++rank) offer(rank);
  for (int64_t given = 0; given < total; given += unit) {
    const size_t rank = offers.top().second;
    offers.pop();
    sizes[rank] += unit;
    offer(rank);
  }
  std::vector<Range> parts;
  int64_t end = 0;
  for (const int64_t size : sizes) {
    parts.push_back({end, std::min(end + size, total)});
    end = parts.back().end;
  }
  return parts;
}

std::map<int, UnitShares> share_out(const Description& model, const Splits& splits, Range units,
                                    std::span<const double> weights) {
  Sharer sharer(model, weights);
  std::map<int, UnitShares> shares;
  for (int unit = static_cast<int>(units.begin); unit < units.end; ++unit) {
    shares[unit] = sharer.run(model.units[unit], splits[unit]);
  }
  return shares;
}

}  // namespace shardfit
