#include "calibrate/solver.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <utility>

namespace shardfit {
namespace {

constexpr int64_t kPanelRows = 64;
// SparseGPT chooses its mask for this many input channels at a time.
constexpr int64_t kMaskColumns = 128;

/// Calls `work(rows)` for this rank's panels of rows, then all-reduces the weight.
template <typename Work>
void share_rows(std::span<float> weight, int64_t inputs, const Crew& crew, const Work& work) {
  const int64_t outputs = std::ssize(weight) / inputs;
  crew.for_each(ceil_div(outputs, kPanelRows), [&](int64_t panel) {
    const Range rows{panel * kPanelRows, std::min((panel + 1) * kPanelRows, outputs)};
    if (panel % crew.ranks.size() == crew.ranks.rank()) return work(rows);
    std::ranges::fill(weight.subspan(rows.begin * inputs, rows.size() * inputs), 0.0F);
  });
  crew.add_up(weight);
}

/// A panel of weight rows, stored [position, row]. With H = L * transpose(L), the loss is the sum
/// over positions i of (pivot_i * (target_i - result_i))^2. target_i is weight_i plus the sum over
/// later positions j of (weight_j - result_j) * L_ji / L_ii. Positions are therefore committed from
/// last to first, and H is never inverted.
class Panel {
 public:
  Panel(std::span<float> weight, Range rows, const Hessian& hessian)
      : hessian_(hessian),
        rows_(rows),
        targets_(hessian.size() * kPanelRows),
        errors_(hessian.size() * kPanelRows),
        weight_{weight.data(), hessian.size()} {
    for (int64_t row = 0; row < rows.size(); ++row) {
      for (int64_t place = 0; place < hessian.size(); ++place)
        target(place, row) = original(place, row);
    }
    errors_ = targets_;
  }

  /// Returns a reference into the weight. The caller may overwrite it when it commits the position.
  float& original(int64_t place, int64_t row) {
    return *weight_.at(rows_.begin + row, hessian_.order()[place]);
  }
  float& target(int64_t place, int64_t row) { return targets_[place * kPanelRows + row]; }
  void settle(int64_t place, int64_t row, float result) {
    errors_[place * kPanelRows + row] -= result;
  }

  /// Calls `decide(position)` from the last position to the first. `decide` must `commit` each row.
  template <typename Decide>
  void walk(Range places, const Decide& decide) {
    constexpr int64_t kFew = 8;
    if (places.size() > kFew) {
      const int64_t middle = places.begin + round_up(places.size() / 2, kFew);
      walk({middle, places.end}, decide);
      carry({middle, places.end}, {places.begin, middle});
      return walk({places.begin, middle}, decide);
    }
    for (int64_t place = places.end - 1; place >= places.begin; --place) {
      decide(place);
      std::array<float, kPanelRows> errors{};
      std::copy_n(&errors_[place * kPanelRows], kPanelRows, errors.begin());
      for (int64_t earlier = places.begin; earlier < place; ++earlier) {
        const float share = *hessian_.lower().at(place, earlier);
        float* targets = &target(earlier, 0);
        for (int64_t row = 0; row < kPanelRows; ++row) targets[row] += share * errors[row];
      }
    }
  }

  /// Adds the errors of committed positions to the targets of earlier positions.
  void carry(Range from, Range to) {
    blas::add_column_products(
        {to.size(), kPanelRows, from.size()}, hessian_.lower().from(from.begin, to.begin),
        {&errors_[from.begin * kPanelRows], kPanelRows}, {&target(to.begin, 0), kPanelRows});
  }

  /// Returns the optimal weights at these positions if none of them were pruned.
  std::vector<float> best_values(Range places) {
    const auto part = [&](std::vector<float>& all) {
      return std::span(all).subspan(places.begin * kPanelRows, places.size() * kPanelRows);
    };
    std::vector<float> values(part(targets_).begin(), part(targets_).end());
    const std::vector<float> errors(part(errors_).begin(), part(errors_).end());
    walk(places, [&](int64_t place) {
      for (int64_t row = 0; row < kPanelRows; ++row) settle(place, row, target(place, row));
    });
    std::ranges::swap_ranges(values, part(targets_));
    std::ranges::copy(errors, part(errors_).begin());
    return values;
  }

 private:
  const Hessian& hessian_;
  Range rows_;
  std::vector<float> targets_;
  std::vector<float> errors_;  // Holds the original weight until its position is committed.
  blas::Out weight_;
};

/// Calls `drop(input)` for the lowest-scoring fraction `sparsity` of `inputs`. The count is rounded
/// cumulatively, so a whole row has the requested sparsity.
template <typename Score, typename Drop>
void drop_least(Range inputs, double sparsity, const Score& score, const Drop& drop) {
  const auto zeros_before = [&](int64_t input) {
    return std::llround(sparsity * static_cast<double>(input));
  };
  const int64_t count = zeros_before(inputs.end) - zeros_before(inputs.begin);
  std::vector<std::pair<float, int64_t>> scores;
  scores.reserve(inputs.size());
  for (int64_t input = inputs.begin; input < inputs.end; ++input)
    scores.emplace_back(score(input), input);
  std::nth_element(scores.begin(), scores.begin() + count, scores.end());
  for (int64_t i = 0; i < count; ++i) drop(scores[i].second);
}

void prune_by_wanda(std::span<float> row, const Pruning& pruning, std::span<const float> squares) {
  const int64_t run = pruning.nm_group_size > 0 ? pruning.nm_group_size : std::ssize(row);
  for (int64_t first = 0; first < std::ssize(row); first += run) {
    drop_least(
        {first, first + run}, pruning.sparsity,
        [&](int64_t input) { return row[input] * row[input] * squares[input]; },
        [&](int64_t input) { row[input] = 0; });
  }
}

void prune_by_sparsegpt(Panel panel, int64_t rows, const Pruning& pruning, const Hessian& hessian) {
  const int64_t run = pruning.nm_group_size > 0 ? pruning.nm_group_size : kMaskColumns;
  const int64_t block = round_up(kMaskColumns, run);
  const auto last_part = [](Range all, int64_t size) {
    return Range{all.begin + (all.size() - 1) / size * size, all.end};
  };
  const auto prune_run = [&](Range places) {
    const std::vector<float> best = panel.best_values(places);
    std::vector<bool> is_zero(best.size());
    const auto at = [&](int64_t place, int64_t row) {
      return (place - places.begin) * kPanelRows + row;
    };
    for (int64_t row = 0; row < rows; ++row) {
      const auto score = [&](int64_t place) {
        return panel.original(place, row) == 0
                   ? -1
                   : std::abs(best[at(place, row)]) * hessian.pivot(place);
      };
      drop_least(places, pruning.sparsity, score,
                 [&](int64_t place) { is_zero[at(place, row)] = true; });
    }
    panel.walk(places, [&](int64_t place) {
      for (int64_t row = 0; row < rows; ++row) {
        float& weight = panel.original(place, row);
        weight = weight == 0 || is_zero[at(place, row)] ? 0 : panel.target(place, row);
        panel.settle(place, row, weight);
      }
    });
  };
  for (Range left{0, hessian.size()}; !left.empty();) {
    const Range places = last_part(left, block);
    for (Range inside = places; !inside.empty();) {
      const Range one = last_part(inside, run);
      prune_run(one);
      inside.end = one.begin;
      panel.carry(one, inside);
    }
    left.end = places.begin;
    panel.carry(places, left);
  }
}

struct Rounder {
  float step(int64_t output, int64_t input) const {
    return grid.cell(output, input).step / stretch[input];
  }
  /// Replaces `value` with its grid level, and returns the dequantized weight.
  float operator()(float& value, float target, int64_t output, int64_t input) const {
    const float size = step(output, input);
    value = keeps_zeros && value == 0 ? 0 : grid.level(target / size, grid.cell(output, input));
    return value * size;
  }

  const Grid& grid;
  std::span<const float> stretch;
  bool keeps_zeros;
};

template <typename OutputOf>
void round_panel(std::span<float> weight, Range rows, const Rounder& round, const Hessian& hessian,
                 const OutputOf& output_of) {
  Panel panel(weight, rows, hessian);
  panel.walk({0, hessian.size()}, [&](int64_t place) {
    for (int64_t row = 0; row < rows.size(); ++row) {
      panel.settle(place, row,
                   round(panel.original(place, row), panel.target(place, row),
                         output_of(rows.begin + row), hessian.order()[place]));
    }
  });
}

/// Applies the recurrence of `Panel` to the rows too, one panel at a time. Each panel starts from
/// the optimal values of its rows, given the errors of the finished rows.
void round_on_both_sides(std::span<float> weight, const Rounder& round, const Hessian& inputs,
                         const Hessian& outputs) {
  const int64_t width = inputs.size();
  // Rows are in the output Hessian's order. Each panel is rounded in place in this buffer.
  std::vector<float> errors(weight.size());
  const blas::Out by_place{errors.data(), width};
  const auto output_of = [&](int64_t place) { return outputs.order()[place]; };
  const auto row_of = [&](int64_t place) { return &weight[output_of(place) * width]; };
  for (int64_t end = outputs.size(); end > 0; end -= kPanelRows) {
    const Range places{std::max<int64_t>(end - kPanelRows, 0), end};
    if (end < outputs.size()) {
      blas::add_column_products({places.size(), width, outputs.size() - end},
                                outputs.lower().from(end, places.begin), by_place.from(end, 0),
                                by_place.from(places.begin, 0));
    }
    for (int64_t place = end - 1; place >= places.begin; --place) {
      float* shift = by_place.at(place);
      for (int64_t earlier = places.begin; earlier < place; ++earlier) {
        const float share = *outputs.lower().at(place, earlier);
        for (int64_t i = 0; i < width; ++i) *by_place.at(earlier, i) -= share * shift[i];
      }
      for (int64_t i = 0; i < width; ++i) shift[i] += row_of(place)[i];
    }
    round_panel(errors, places, round, inputs, output_of);
    for (int64_t place = places.begin; place < end; ++place) {
      for (int64_t i = 0; i < width; ++i) {
        const float level = *by_place.at(place, i);
        *by_place.at(place, i) =
            std::exchange(row_of(place)[i], level) - level * round.step(output_of(place), i);
      }
    }
  }
}

}  // namespace

uint64_t solver_thread_bytes(int64_t inputs) {
  return 2 * (inputs + 2 * kMaskColumns) * kPanelRows * sizeof(float);
}

void prune(std::span<float> weight, const Pruning& pruning, const Statistics& inputs,
           const Crew& crew) {
  const int64_t width = std::ssize(inputs.squares);
  share_rows(weight, width, crew, [&](Range rows) {
    if (pruning.method == PruneMethod::sparsegpt) {
      return prune_by_sparsegpt({weight, rows, *inputs.hessian}, rows.size(), pruning,
                                *inputs.hessian);
    }
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      prune_by_wanda(weight.subspan(row * width, width), pruning, inputs.squares);
    }
  });
}

void round_to_levels(std::span<float> weight, std::span<const float> stretch, const Grid& grid,
                     const Metrics& metrics, bool keeps_zeros, const Crew& crew) {
  const int64_t width = std::ssize(stretch);
  const Rounder round{grid, stretch, keeps_zeros};
  if (metrics.inputs != nullptr && metrics.outputs != nullptr && !keeps_zeros) {
    return round_on_both_sides(weight, round, *metrics.inputs, *metrics.outputs);
  }
  share_rows(weight, width, crew, [&](Range rows) {
    if (metrics.inputs != nullptr) {
      return round_panel(weight, rows, round, *metrics.inputs, std::identity());
    }
    for (int64_t at = rows.begin * width; at < rows.end * width; ++at) {
      round(weight[at], weight[at], at / width, at % width);
    }
  });
}

}  // namespace shardfit
