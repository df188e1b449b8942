#include "device/cpu/experts.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "device/host_experts.h"
#include "quant/cpu_workspace.h"

namespace shardfit::cpu {
namespace {

using Projection = op::Experts::Projection;
using Array = MoeScratch::Array;
using Arrays = MoeScratch::Arrays;

/// An expert and the tokens routed to it.
struct Group {
  int64_t slot = -1;  ///< A negative slot ends the list.
  Range choices;      ///< The group's range in the sorted list of routed experts.

  int64_t tokens() const { return choices.size(); }
  /// Returns the cost of one output column. Fetching its weights takes about as long as multiplying
  /// eight tokens by them.
  int64_t cost() const { return tokens() + 8; }
  /// Columns are split at cache lines of the output, or at whole tiles of a panel.
  int64_t step() const { return tokens() <= kMaxGemvRows ? 16 : kMaxTileRows; }
};
static_assert(sizeof(Group) == MoeScratch::kGroupBytes);

/// Lays the columns of all groups end to end on a line, each as long as its cost. Calls
/// `body(group, columns)` for the columns that start in `part` of that line.
template <class Body>
void for_columns_in(Range part, std::span<const Group> groups, int64_t width, const Body& body) {
  int64_t start = 0;
  for (const Group& group : groups) {
    const int64_t length = group.cost() * width;
    const auto column = [&](int64_t at) {
      if (at <= start) return int64_t{0};
      if (at >= start + length) return width;
      return std::min(round_up((at - start) / group.cost(), group.step()), width);
    };
    const Range columns{column(part.begin), column(part.end)};
    if (!columns.empty()) body(group, columns);
    start += length;
  }
}

/// One worker's share of a layer's MoE FFN. Experts run in batches that fit the scratch. An expert
/// is never split between batches, so the kernel that a token gets does not depend on which other
/// experts take part.
class ExpertRun {
 public:
  ExpertRun(const Kernels& kernels, const op::Experts& experts, const Team& team)
      : kernels_(kernels),
        experts_(experts),
        team_(team),
        tokens_(team.call.rows(experts.out)),
        scratch_(experts.shape(), tokens_),
        groups_(reinterpret_cast<Group*>(team.staged + scratch_.groups)),
        sorted_(reinterpret_cast<int32_t*>(team.staged + scratch_.assignments)),
        has_one_input_(tokens_ == 1 && reads_alike(experts.gate) &&
                       (!experts.up || reads_alike(*experts.up))) {}

  void group_by_expert() {
    const std::span choices(host_choices(experts_.choices), tokens_ * experts_.chosen());
    auto* ends = reinterpret_cast<int32_t*>(team_.staged + scratch_.ends);
    const auto end_of = [&](const RoutedExpert& choice) -> int32_t& {
      return ends[static_cast<int64_t>(choice.expert)];
    };
    std::fill_n(ends, experts_.experts, 0);
    for (const RoutedExpert& choice : choices) {
      if (!is_elsewhere(choice)) ++end_of(choice);
    }

    Group* next = groups_;
    int32_t listed = 0;
    for (int64_t expert = 0; expert < experts_.experts; ++expert) {
      const int32_t count = std::exchange(ends[expert], -1);
      if (count == 0 || slot_of(experts_, expert) < 0) continue;
      ends[expert] = listed;
      *next++ = {slot_of(experts_, expert), {listed, listed + count}};
      listed += count;
    }
    *next = {};
    for (int32_t i = 0; i < std::ssize(choices); ++i) {
      if (is_elsewhere(choices[i])) continue;
      if (int32_t& end = end_of(choices[i]); end >= 0) sorted_[end++] = i;
    }
    if (has_one_input_ && listed > 0) gather(*groups_, {0, 1});
  }

  void run() {
    for (const Group* first = groups_; first->slot >= 0; first += wave_.size()) {
      const Group* end = first + 1;
      while (end->slot >= 0 && end->choices.end - first->choices.begin <= scratch_.rows) ++end;
      wave_ = {first, end};
      if (first != groups_) team_.worker.barrier();
      run_wave();
    }
  }

 private:
  /// Returns whether all experts preprocess the input in the same way before their matmul.
  static bool reads_alike(const Projection& projection) {
    return !projection.scale && !projection.weight.matrix.scaling.act_order;
  }

  void run_wave() {
    if (!has_one_input_) {
      share_rows([&](const Group& group, Range rows) { gather(group, rows); });
    }
    share_columns(experts_.down.weight.matrix.columns,
                  [&](const Group& group, Range columns) { expand(group, columns); });
    team_.worker.barrier();
    if (experts_.down.rounding || scratch_.down.staged.row_bytes > 0) {
      share_rows([&](const Group& group, Range rows) {
        round(experts_.down, scratch_.down, group, rows);
        stage(experts_.down, scratch_.down, group, rows);
      });
    }
    share_columns(experts_.in.width,
                  [&](const Group& group, Range columns) { contract(group, columns); });
  }

  /// Calls `body(group, rows of the group)` for this worker's rows, then waits for all workers.
  template <class Body>
  void share_rows(const Body& body) const {
    const Range mine = team_.worker.share(first_row(wave_.back()) + wave_.back().tokens());
    for (const Group& group : wave_) {
      const Range rows{std::max<int64_t>(mine.begin - first_row(group), 0),
                       std::min(mine.end - first_row(group), group.tokens())};
      if (!rows.empty()) body(group, rows);
    }
    team_.worker.barrier();
  }

  /// Calls `body(group, columns)` for this worker's part of the batch.
  template <class Body>
  void share_columns(int64_t width, const Body& body) {
    int64_t total = 0;
    for (const Group& group : wave_) total += group.cost() * width;
    // Single-token experts all cost the same and are memory-bound, so one long stream per worker is
    // fastest.
    if (std::ranges::all_of(wave_, [](const Group& group) { return group.tokens() == 1; })) {
      return for_columns_in(team_.worker.share(total), wave_, width, body);
    }
    // Each round of tasks takes half of the remaining work, so all workers finish at about the same
    // time.
    constexpr int64_t kRounds = 5;
    const int64_t workers = team_.worker.count();
    const auto left_before = [&](int64_t round) { return round < kRounds ? total >> round : 0; };
    for (int64_t task = claim(); task < kRounds * workers; task = claim()) {
      const int64_t left = left_before(task / workers);
      const Range part =
          even_part(left - left_before(task / workers + 1), 1, task % workers, workers);
      for_columns_in({total - left + part.begin, total - left + part.end}, wave_, width, body);
    }
    // Each worker has also made one claim that found no task.
    earlier_claims_ += (kRounds + 1) * workers;
  }

  int64_t claim() const { return team_.claim() - earlier_claims_; }

  void gather(const Group& group, Range rows) const {
    const auto prepare = [&](const Projection& projection, const Arrays& arrays) {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const int64_t token = sorted_[group.choices.begin + row] / experts_.chosen();
        std::copy_n(host_row(experts_.in, token), experts_.in.width,
                    host_row(floats(arrays.in, input_row(arrays, group)), row));
      }
      round(projection, arrays, group, rows);
    };
    prepare(experts_.gate, scratch_.gate);
    stage(experts_.gate, scratch_.gate, group, rows);
    if (!experts_.up) return;
    const Arrays& up = scratch_.up;
    if (up.in.offset != scratch_.gate.in.offset) prepare(*experts_.up, up);
    if (up.staged.offset != scratch_.gate.staged.offset) stage(*experts_.up, up, group, rows);
  }

  /// Computes some columns of the gate and up projections, and applies the GLU.
  void expand(const Group& group, Range columns) const {
    const int64_t spread = experts_.up ? 1 : 2;
    const Operand gates = multiply(experts_.gate, scratch_.gate, group,
                                   {spread * columns.begin, spread * columns.end});
    const Operand ups =
        experts_.up ? multiply(*experts_.up, scratch_.up, group, columns) : Operand();
    const Operand hidden = floats(scratch_.down.in, first_row(group));
    for (int64_t row = 0; row < group.tokens(); ++row) {
      kernels_.gate(experts_.gating, host_row(gates, row) + spread * columns.begin,
                    experts_.up ? host_row(ups, row) + columns.begin : nullptr,
                    host_row(hidden, row) + columns.begin, columns.size());
    }
  }

  /// Computes some columns of the down projection, and scatters them to the output.
  void contract(const Group& group, Range columns) const {
    const Operand results = multiply(experts_.down, scratch_.down, group, columns);
    for (int64_t row = 0; row < group.tokens(); ++row) {
      float* out = host_row(experts_.out, 0) + sorted_[group.choices.begin + row] * results.width;
      std::copy_n(host_row(results, row) + columns.begin, columns.size(), out + columns.begin);
    }
  }

  void round(const Projection& projection, const Arrays& arrays, const Group& group,
             Range rows) const {
    const Operand in = floats(arrays.in, input_row(arrays, group));
    if (const auto rounding = rounding_of(projection, group.slot, in)) {
      kernels_.round(*rounding, team_.call, rows);
    }
  }

  void stage(const Projection& projection, const Arrays& arrays, const Group& group,
             Range rows) const {
    if (arrays.staged.row_bytes == 0) return;
    with_product(projection, arrays, group, {}, [&](const op::Linear& linear, const Team& alone) {
      kernels_.stage(linear, alone, rows);
    });
  }

  Operand multiply(const Projection& projection, const Arrays& arrays, const Group& group,
                   Range columns) const {
    with_product(projection, arrays, group, columns, kernels_.linear);
    return floats(arrays.out, first_row(group));
  }

  /// Calls `body(linear, ctx)` with the group's projection, set up as a forward call of its own.
  template <class Body>
  void with_product(const Projection& projection, const Arrays& arrays, const Group& group,
                    Range columns, const Body& body) const {
    const int64_t row = input_row(arrays, group);
    const HostCall call{team_.call.regions, {.tokens = group.tokens()}};
    std::atomic<int64_t> claimed = 0;
    body(product_of(projection, group.slot, floats(arrays.in, row),
                    floats(arrays.out, first_row(group)), experts_.may_round),
         Team{call, team_.worker, claimed, address(arrays.staged, row), columns});
  }

  /// Returns the group's first row in the scratch arrays.
  int64_t first_row(const Group& group) const {
    return wave_.empty() ? 0 : group.choices.begin - wave_.front().choices.begin;
  }
  int64_t input_row(const Arrays& arrays, const Group& group) const {
    return has_one_input_ && &arrays != &scratch_.down ? 0 : first_row(group);
  }
  std::byte* address(const Array& array, int64_t row) const {
    return team_.staged + array.offset + row * array.row_bytes;
  }
  /// Returns a scratch array as an operand that starts at `row`.
  Operand floats(const Array& array, int64_t row) const {
    return {{host_buffer(address(array, row)), 0, (scratch_.rows - row) * array.row_bytes},
            RowKind::tokens,
            static_cast<int64_t>(array.row_bytes / sizeof(float))};
  }

  const Kernels& kernels_;
  const op::Experts& experts_;
  const Team& team_;
  int64_t tokens_;
  MoeScratch scratch_;
  Group* groups_;
  int32_t* sorted_;     // Indices into the flat list of all tokens' routed experts.
  bool has_one_input_;  // A single token is gathered and quantized once for all of its experts.
  std::span<const Group> wave_;
  int64_t earlier_claims_ = 0;
};

}  // namespace

void route_rows(const Kernels& kernels, const op::Route& route, Range rows) {
  const int64_t chosen = route.routing.top_k;
  const auto number_of = [&](int64_t expert) {
    return static_cast<float>(index_among(route.routing.local_experts, expert));
  };
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const std::span<const float> scores(host_row(route.in, row), route.in.width);
    const std::span best(host_choices(route.out) + row * chosen, chosen);
    if (!kernels.find_peak(scores).all_finite) {
      for (int64_t rank = 0; rank < chosen; ++rank) best[rank] = {number_of(rank), NAN};
      continue;
    }
    // Finds the top k by insertion sort. The `weight` fields hold scores until the softmax.
    std::ranges::fill(best, RoutedExpert{0, -INFINITY});
    for (int64_t expert = 0; expert < route.in.width; ++expert) {
      if (scores[expert] <= best.back().weight) continue;
      int64_t rank = chosen - 1;
      for (; rank > 0 && scores[expert] > best[rank - 1].weight; --rank)
        best[rank] = best[rank - 1];
      best[rank] = {number_of(expert), scores[expert]};
    }
    const float peak = best.front().weight;
    double total = 0;
    for (RoutedExpert& choice : best) {
      choice.weight = std::exp(choice.weight - peak);
      total += choice.weight;
    }
    if (!route.routing.renormalized) total = kernels.exponentiate(scores, peak, 1, nullptr);
    for (RoutedExpert& choice : best) choice.weight = static_cast<float>(choice.weight / total);
  }
}

void group_by_expert(const Kernels& kernels, const op::Experts& experts, const Team& team) {
  ExpertRun(kernels, experts, team).group_by_expert();
}

void run_experts(const Kernels& kernels, const op::Experts& experts, const Team& team) {
  ExpertRun(kernels, experts, team).run();
}

}  // namespace shardfit::cpu
