#include "compress/calibration/solver.h"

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
void for_each_row_panel(std::span<float> weight, int64_t inputs, const CalibrationContext& ctx,
                        const Work& work) {
  const int64_t outputs = std::ssize(weight) / inputs;
  ctx.parallel_for(ceil_div(outputs, kPanelRows), [&](int64_t panel) {
    const Range rows{panel * kPanelRows, std::min((panel + 1) * kPanelRows, outputs)};
    if (panel % ctx.ranks.size() == ctx.ranks.rank()) return work(rows);
    std::ranges::fill(weight.subspan(rows.begin * inputs, rows.size() * inputs), 0.0F);
  });
  ctx.all_reduce(weight);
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
      for (int64_t position = 0; position < hessian.size(); ++position)
        target(position, row) = original(position, row);
    }
    errors_ = targets_;
  }

  /// Returns a reference into the weight. The caller may overwrite it when it commits the position.
  float& original(int64_t position, int64_t row) {
    return *weight_.at(rows_.begin + row, hessian_.permutation()[position]);
  }
  float& target(int64_t position, int64_t row) { return targets_[position * kPanelRows + row]; }
  void commit(int64_t position, int64_t row, float result) {
    errors_[position * kPanelRows + row] -= result;
  }

  /// Calls `decide(position)` from the last position to the first. `decide` must `commit` each row.
  template <typename Decide>
  void sweep(Range positions, const Decide& decide) {
    constexpr int64_t kLeafSize = 8;
    if (positions.size() > kLeafSize) {
      const int64_t middle = positions.begin + round_up(positions.size() / 2, kLeafSize);
      sweep({middle, positions.end}, decide);
      propagate_errors({middle, positions.end}, {positions.begin, middle});
      return sweep({positions.begin, middle}, decide);
    }
    for (int64_t position = positions.end - 1; position >= positions.begin; --position) {
      decide(position);
      std::array<float, kPanelRows> errors{};
      std::copy_n(&errors_[position * kPanelRows], kPanelRows, errors.begin());
      for (int64_t earlier = positions.begin; earlier < position; ++earlier) {
        const float coefficient = *hessian_.lower().at(position, earlier);
        float* targets = &target(earlier, 0);
        for (int64_t row = 0; row < kPanelRows; ++row) targets[row] += coefficient * errors[row];
      }
    }
  }

  /// Adds the errors of committed positions to the targets of earlier positions.
  void propagate_errors(Range from, Range to) {
    blas::add_gemm_tn(
        {to.size(), kPanelRows, from.size()}, hessian_.lower().from(from.begin, to.begin),
        {&errors_[from.begin * kPanelRows], kPanelRows}, {&target(to.begin, 0), kPanelRows});
  }

  /// Returns the optimal weights at these positions if none of them were pruned.
  std::vector<float> unconstrained_optimum(Range positions) {
    const auto part = [&](std::vector<float>& all) {
      return std::span(all).subspan(positions.begin * kPanelRows, positions.size() * kPanelRows);
    };
    std::vector<float> values(part(targets_).begin(), part(targets_).end());
    const std::vector<float> errors(part(errors_).begin(), part(errors_).end());
    sweep(positions, [&](int64_t position) {
      for (int64_t row = 0; row < kPanelRows; ++row) commit(position, row, target(position, row));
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
  blas::View weight_;
};

/// Calls `drop(input)` for the lowest-scoring fraction `sparsity` of `inputs`. The count is rounded
/// cumulatively, so a whole row has the requested sparsity.
template <typename Score, typename Drop>
void drop_lowest(Range inputs, double sparsity, const Score& score, const Drop& drop) {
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

void prune_by_wanda(std::span<float> row, const Pruning& pruning,
                    std::span<const float> sum_squares) {
  const int64_t group_size = pruning.nm_group_size > 0 ? pruning.nm_group_size : std::ssize(row);
  for (int64_t first = 0; first < std::ssize(row); first += group_size) {
    drop_lowest(
        {first, first + group_size}, pruning.sparsity,
        [&](int64_t input) { return row[input] * row[input] * sum_squares[input]; },
        [&](int64_t input) { row[input] = 0; });
  }
}

void prune_by_sparsegpt(Panel panel, int64_t rows, const Pruning& pruning, const Hessian& hessian) {
  const int64_t group_size = pruning.nm_group_size > 0 ? pruning.nm_group_size : kMaskColumns;
  const int64_t block = round_up(kMaskColumns, group_size);
  const auto last_part = [](Range all, int64_t size) {
    return Range{all.begin + (all.size() - 1) / size * size, all.end};
  };
  const auto prune_group = [&](Range positions) {
    const std::vector<float> best = panel.unconstrained_optimum(positions);
    std::vector<bool> is_zero(best.size());
    const auto at = [&](int64_t position, int64_t row) {
      return (position - positions.begin) * kPanelRows + row;
    };
    for (int64_t row = 0; row < rows; ++row) {
      const auto score = [&](int64_t position) {
        return panel.original(position, row) == 0
                   ? -1
                   : std::abs(best[at(position, row)]) * hessian.pivot(position);
      };
      drop_lowest(positions, pruning.sparsity, score,
                  [&](int64_t position) { is_zero[at(position, row)] = true; });
    }
    panel.sweep(positions, [&](int64_t position) {
      for (int64_t row = 0; row < rows; ++row) {
        float& weight = panel.original(position, row);
        weight = weight == 0 || is_zero[at(position, row)] ? 0 : panel.target(position, row);
        panel.commit(position, row, weight);
      }
    });
  };
  for (Range remaining{0, hessian.size()}; !remaining.empty();) {
    const Range positions = last_part(remaining, block);
    for (Range inside = positions; !inside.empty();) {
      const Range group = last_part(inside, group_size);
      prune_group(group);
      inside.end = group.begin;
      panel.propagate_errors(group, inside);
    }
    remaining.end = positions.begin;
    panel.propagate_errors(positions, remaining);
  }
}

struct GridRounder {
  float effective_scale(int64_t output, int64_t input) const {
    return grid.params(output, input).scale / channel_scales[input];
  }
  /// Replaces `value` with its grid level, and returns the dequantized weight.
  float operator()(float& value, float target, int64_t output, int64_t input) const {
    const float size = effective_scale(output, input);
    value = keeps_zeros && value == 0
                ? 0
                : grid.nearest_level(target / size, grid.params(output, input));
    return value * size;
  }

  const QuantGrid& grid;
  std::span<const float> channel_scales;
  bool keeps_zeros;
};

template <typename OutputOf>
void round_panel(std::span<float> weight, Range rows, const GridRounder& round,
                 const Hessian& hessian, const OutputOf& output_of) {
  Panel panel(weight, rows, hessian);
  panel.sweep({0, hessian.size()}, [&](int64_t position) {
    for (int64_t row = 0; row < rows.size(); ++row) {
      panel.commit(position, row,
                   round(panel.original(position, row), panel.target(position, row),
                         output_of(rows.begin + row), hessian.permutation()[position]));
    }
  });
}

/// Applies the recurrence of `Panel` to the rows too, one panel at a time. Each panel starts from
/// the optimal values of its rows, given the errors of the finished rows.
void round_with_output_hessian(std::span<float> weight, const GridRounder& round,
                               const Hessian& inputs, const Hessian& outputs) {
  const int64_t width = inputs.size();
  // Rows are in the output Hessian's order. Each panel is rounded in place in this buffer.
  std::vector<float> errors(weight.size());
  const blas::View by_position{errors.data(), width};
  const auto output_of = [&](int64_t position) { return outputs.permutation()[position]; };
  const auto row_of = [&](int64_t position) { return &weight[output_of(position) * width]; };
  for (int64_t end = outputs.size(); end > 0; end -= kPanelRows) {
    const Range positions{std::max<int64_t>(end - kPanelRows, 0), end};
    if (end < outputs.size()) {
      blas::add_gemm_tn({positions.size(), width, outputs.size() - end},
                        outputs.lower().from(end, positions.begin), by_position.from(end, 0),
                        by_position.from(positions.begin, 0));
    }
    for (int64_t position = end - 1; position >= positions.begin; --position) {
      float* shift = by_position.at(position);
      for (int64_t earlier = positions.begin; earlier < position; ++earlier) {
        const float coefficient = *outputs.lower().at(position, earlier);
        for (int64_t i = 0; i < width; ++i) *by_position.at(earlier, i) -= coefficient * shift[i];
      }
      for (int64_t i = 0; i < width; ++i) shift[i] += row_of(position)[i];
    }
    round_panel(errors, positions, round, inputs, output_of);
    for (int64_t position = positions.begin; position < end; ++position) {
      for (int64_t i = 0; i < width; ++i) {
        const float level = *by_position.at(position, i);
        *by_position.at(position, i) = std::exchange(row_of(position)[i], level) -
                                       level * round.effective_scale(output_of(position), i);
      }
    }
  }
}

}  // namespace

uint64_t solver_thread_bytes(int64_t inputs) {
  return 2 * (inputs + 2 * kMaskColumns) * kPanelRows * sizeof(float);
}

void prune(std::span<float> weight, const Pruning& pruning, const InputStatistics& inputs,
           const CalibrationContext& ctx) {
  const int64_t width = std::ssize(inputs.sum_squares);
  for_each_row_panel(weight, width, ctx, [&](Range rows) {
    if (pruning.method == PruneMethod::sparsegpt) {
      return prune_by_sparsegpt({weight, rows, *inputs.hessian}, rows.size(), pruning,
                                *inputs.hessian);
    }
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      prune_by_wanda(weight.subspan(row * width, width), pruning, inputs.sum_squares);
    }
  });
}

void round_to_grid(std::span<float> weight, std::span<const float> channel_scales,
                   const QuantGrid& grid, const GptqHessians& hessians, bool keeps_zeros,
                   const CalibrationContext& ctx) {
  const int64_t width = std::ssize(channel_scales);
  const GridRounder round{grid, channel_scales, keeps_zeros};
  if (hessians.inputs != nullptr && hessians.outputs != nullptr && !keeps_zeros) {
    return round_with_output_hessian(weight, round, *hessians.inputs, *hessians.outputs);
  }
  for_each_row_panel(weight, width, ctx, [&](Range rows) {
    if (hessians.inputs != nullptr) {
      return round_panel(weight, rows, round, *hessians.inputs, std::identity());
    }
    for (int64_t at = rows.begin * width; at < rows.end * width; ++at) {
      round(weight[at], weight[at], at / width, at % width);
    }
  });
}

}  // namespace shardfit
