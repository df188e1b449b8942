#include "device/cpu/moe.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "quant/cpu_workspace.h"

namespace shardfit::cpu {
namespace {

using Projection = op::MoeFfn::Projection;
using Array = MoeScratch::Array;
using Arrays = MoeScratch::Arrays;

/// An expert and the tokens routed to it.
struct ExpertGroup {
  int64_t slot = -1;  ///< A negative slot ends the list.
  Range entries;      ///< The group's range in the sorted list of routed experts.

  int64_t tokens() const { return entries.size(); }
  /// Returns the cost of one output column. Fetching its weights takes about as long as multiplying
  /// eight tokens by them.
  int64_t cost() const { return tokens() + 8; }
  /// Columns are split at cache lines of the output, or at whole tiles of a panel.
  int64_t column_multiple() const { return tokens() <= kMaxGemvRows ? 16 : kMaxTileRows; }
};
static_assert(sizeof(ExpertGroup) == MoeScratch::kGroupBytes);

/// Lays the columns of all groups end to end on a line, each as long as its cost. Calls
/// `body(group, columns)` for the columns that start in `part` of that line.
template <class Body>
void for_columns_in(Range part, std::span<const ExpertGroup> groups, int64_t width,
                    const Body& body) {
  int64_t start = 0;
  for (const ExpertGroup& group : groups) {
    const int64_t length = group.cost() * width;
    const auto column = [&](int64_t at) {
      if (at <= start) return int64_t{0};
      if (at >= start + length) return width;
      return std::min(round_up((at - start) / group.cost(), group.column_multiple()), width);
    };
    const Range columns{column(part.begin), column(part.end)};
    if (!columns.empty()) body(group, columns);
    start += length;
  }
}

/// One worker's share of a layer's MoE FFN. Experts run in batches that fit the scratch. An expert
/// is never split between batches, so the kernel that a token gets does not depend on which other
/// experts take part.
class MoeRunner {
 public:
  MoeRunner(const Kernels& kernels, const op::MoeFfn& moe, const WorkerContext& ctx)
      : kernels_(kernels),
        moe_(moe),
        ctx_(ctx),
        tokens_(ctx.call.rows(moe.out)),
        scratch_(moe.shape(), tokens_),
        groups_(reinterpret_cast<ExpertGroup*>(ctx.staged + scratch_.groups)),
        sorted_(reinterpret_cast<int32_t*>(ctx.staged + scratch_.assignments)),
        has_one_input_(tokens_ == 1 && can_share_input(moe.gate) &&
                       (!moe.up || can_share_input(*moe.up))) {}

  void group_by_expert() {
    const std::span routed(host_routed(moe_.routed), tokens_ * moe_.top_k());
    auto* ends = reinterpret_cast<int32_t*>(ctx_.staged + scratch_.ends);
    const auto end_of = [&](const RoutedExpert& entry) -> int32_t& {
      return ends[static_cast<int64_t>(entry.expert)];
    };
    std::fill_n(ends, moe_.num_experts, 0);
    for (const RoutedExpert& entry : routed) {
      if (!is_remote(entry)) ++end_of(entry);
    }

    ExpertGroup* next = groups_;
    int32_t listed = 0;
    for (int64_t expert = 0; expert < moe_.num_experts; ++expert) {
      const int32_t count = std::exchange(ends[expert], -1);
      if (count == 0 || slot_of(moe_, expert) < 0) continue;
      ends[expert] = listed;
      *next++ = {slot_of(moe_, expert), {listed, listed + count}};
      listed += count;
    }
    *next = {};
    for (int32_t i = 0; i < std::ssize(routed); ++i) {
      if (is_remote(routed[i])) continue;
      if (int32_t& end = end_of(routed[i]); end >= 0) sorted_[end++] = i;
    }
    if (has_one_input_ && listed > 0) gather(*groups_, {0, 1});
  }

  void run() {
    for (const ExpertGroup* first = groups_; first->slot >= 0; first += batch_.size()) {
      const ExpertGroup* end = first + 1;
      while (end->slot >= 0 && end->entries.end - first->entries.begin <= scratch_.rows) ++end;
      batch_ = {first, end};
      if (first != groups_) ctx_.worker.barrier();
      run_batch();
    }
  }

 private:
  /// Returns whether all experts preprocess the input in the same way before their matmul.
  static bool can_share_input(const Projection& projection) {
    return !projection.scale && !projection.weight.matrix.scaling.act_order;
  }

  bool is_staged(const Projection& projection) const {
    return stages_input({.weight = {{}, projection.weight.matrix},
                         .quantize_activations = moe_.quantize_activations},
                        ctx_.extension);
  }

  void run_batch() {
    if (!has_one_input_) {
      share_rows([&](const ExpertGroup& group, Range rows) { gather(group, rows); });
    }
    share_columns(moe_.down.weight.matrix.columns, [&](const ExpertGroup& group, Range columns) {
      gate_up_projection(group, columns);
    });
    ctx_.worker.barrier();
    if (moe_.down.input_quant || is_staged(moe_.down)) {
      share_rows([&](const ExpertGroup& group, Range rows) {
        fake_quant(moe_.down, scratch_.down, group, rows);
        stage(moe_.down, scratch_.down, group, rows);
      });
    }
    share_columns(moe_.in.width, [&](const ExpertGroup& group, Range columns) {
      down_projection(group, columns);
    });
  }

  /// Calls `body(group, rows of the group)` for this worker's rows, then waits for all workers.
  template <class Body>
  void share_rows(const Body& body) const {
    const Range mine = ctx_.worker.share(first_row(batch_.back()) + batch_.back().tokens());
    for (const ExpertGroup& group : batch_) {
      const Range rows{std::max<int64_t>(mine.begin - first_row(group), 0),
                       std::min(mine.end - first_row(group), group.tokens())};
      if (!rows.empty()) body(group, rows);
    }
    ctx_.worker.barrier();
  }

  /// Calls `body(group, columns)` for this worker's part of the batch.
  template <class Body>
  void share_columns(int64_t width, const Body& body) {
    int64_t total = 0;
    for (const ExpertGroup& group : batch_) total += group.cost() * width;
    // Single-token experts all cost the same and are memory-bound, so one long stream per worker is
    // fastest.
    if (std::ranges::all_of(batch_, [](const ExpertGroup& group) { return group.tokens() == 1; })) {
      return for_columns_in(ctx_.worker.share(total), batch_, width, body);
    }
    // Each round of tasks takes half of the remaining work, so all workers finish at about the same
    // time.
    constexpr int64_t kRounds = 5;
    const int64_t workers = ctx_.worker.count();
    const auto left_before = [&](int64_t pass) { return pass < kRounds ? total >> pass : 0; };
    for (int64_t task = claim(); task < kRounds * workers; task = claim()) {
      const int64_t left = left_before(task / workers);
      const Range part =
          even_part(left - left_before(task / workers + 1), 1, task % workers, workers);
      for_columns_in({total - left + part.begin, total - left + part.end}, batch_, width, body);
    }
    // Each worker has also made one claim that found no task.
    earlier_claims_ += (kRounds + 1) * workers;
  }

  int64_t claim() const { return ctx_.claim() - earlier_claims_; }

  void gather(const ExpertGroup& group, Range rows) const {
    const auto prepare = [&](const Projection& projection, const Arrays& arrays) {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const int64_t token = sorted_[group.entries.begin + row] / moe_.top_k();
        std::copy_n(host_row(moe_.in, token), moe_.in.width,
                    host_row(floats(arrays.in, input_row(arrays, group)), row));
      }
      fake_quant(projection, arrays, group, rows);
    };
    prepare(moe_.gate, scratch_.gate);
    stage(moe_.gate, scratch_.gate, group, rows);
    if (!moe_.up) return;
    const Arrays& up = scratch_.up;
    if (up.in.offset != scratch_.gate.in.offset) prepare(*moe_.up, up);
    if (up.staged.offset != scratch_.gate.staged.offset) stage(*moe_.up, up, group, rows);
  }

  /// Computes some columns of the gate and up projections, and applies the GLU.
  void gate_up_projection(const ExpertGroup& group, Range columns) const {
    const int64_t spread = moe_.up ? 1 : 2;
    const Operand gates =
        multiply(moe_.gate, scratch_.gate, group, {spread * columns.begin, spread * columns.end});
    const Operand ups = moe_.up ? multiply(*moe_.up, scratch_.up, group, columns) : Operand();
    const Operand hidden = floats(scratch_.down.in, first_row(group));
    for (int64_t row = 0; row < group.tokens(); ++row) {
      kernels_.gate(moe_.gating, host_row(gates, row) + spread * columns.begin,
                    moe_.up ? host_row(ups, row) + columns.begin : nullptr,
                    host_row(hidden, row) + columns.begin, columns.size());
    }
  }

  /// Computes some columns of the down projection, and scatters them to the output.
  void down_projection(const ExpertGroup& group, Range columns) const {
    const Operand results = multiply(moe_.down, scratch_.down, group, columns);
    for (int64_t row = 0; row < group.tokens(); ++row) {
      float* out = host_row(moe_.out, 0) + sorted_[group.entries.begin + row] * results.width;
      std::copy_n(host_row(results, row) + columns.begin, columns.size(), out + columns.begin);
    }
  }

  void fake_quant(const Projection& projection, const Arrays& arrays, const ExpertGroup& group,
                  Range rows) const {
    const Operand in = floats(arrays.in, input_row(arrays, group));
    // The CPU kernel allows the output to be the input.
    if (const auto quant_op = projection.fake_quant(group.slot, in, in)) {
      kernels_.fake_quant(*quant_op, ctx_.call, rows);
    }
  }

  void stage(const Projection& projection, const Arrays& arrays, const ExpertGroup& group,
             Range rows) const {
    if (!is_staged(projection)) return;
    with_linear(projection, arrays, group, {},
                [&](const op::Linear& linear, const WorkerContext& own_ctx) {
                  kernels_.stage(linear, own_ctx, rows);
                });
  }

  Operand multiply(const Projection& projection, const Arrays& arrays, const ExpertGroup& group,
                   Range columns) const {
    with_linear(projection, arrays, group, columns, kernels_.linear);
    return floats(arrays.out, first_row(group));
  }

  /// Calls `body(linear, ctx)` with the group's projection, set up as a forward call of its own.
  template <class Body>
  void with_linear(const Projection& projection, const Arrays& arrays, const ExpertGroup& group,
                   Range columns, const Body& body) const {
    const int64_t row = input_row(arrays, group);
    const HostCall call{ctx_.call.regions, {.tokens = group.tokens()}};
    std::atomic<int64_t> claimed = 0;
    body(projection.linear(group.slot, floats(arrays.in, row), floats(arrays.out, first_row(group)),
                           moe_.quantize_activations),
         WorkerContext{ctx_.extension, call, ctx_.worker, claimed, address(arrays.staged, row),
                       columns});
  }

  /// Returns the group's first row in the scratch arrays.
  int64_t first_row(const ExpertGroup& group) const {
    return batch_.empty() ? 0 : group.entries.begin - batch_.front().entries.begin;
  }
  int64_t input_row(const Arrays& arrays, const ExpertGroup& group) const {
    return has_one_input_ && &arrays != &scratch_.down ? 0 : first_row(group);
  }
  std::byte* address(const Array& array, int64_t row) const {
    return ctx_.staged + array.offset + row * array.row_bytes;
  }
  /// Returns a scratch array as an operand that starts at `row`.
  Operand floats(const Array& array, int64_t row) const {
    return {{host_buffer(address(array, row)), 0, (scratch_.rows - row) * array.row_bytes},
            RowKind::tokens,
            static_cast<int64_t>(array.row_bytes / sizeof(float))};
  }

  const Kernels& kernels_;
  const op::MoeFfn& moe_;
  const WorkerContext& ctx_;
  int64_t tokens_;
  MoeScratch scratch_;
  ExpertGroup* groups_;
  int32_t* sorted_;     // Indices into the flat list of all tokens' routed experts.
  bool has_one_input_;  // A single token is gathered and quantized once for all of its experts.
  std::span<const ExpertGroup> batch_;
  int64_t earlier_claims_ = 0;
};

}  // namespace

void route_rows(const Kernels& kernels, const op::Route& route, Range rows) {
  const int64_t top_k = route.routing.top_k;
  const auto local_number = [&](int64_t expert) {
    return static_cast<float>(local_index(route.routing.local_experts, expert));
  };
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const std::span<const float> scores(host_row(route.in, row), route.in.width);
    const std::span best(host_routed(route.out) + row * top_k, top_k);
    if (!kernels.argmax(scores).all_finite) {
      for (int64_t k = 0; k < top_k; ++k) best[k] = {local_number(k), NAN};
      continue;
    }
    // Finds the top k by insertion sort. The `weight` fields hold scores until the softmax.
    std::ranges::fill(best, RoutedExpert{0, -INFINITY});
    for (int64_t expert = 0; expert < route.in.width; ++expert) {
      if (scores[expert] <= best.back().weight) continue;
      int64_t k = top_k - 1;
      for (; k > 0 && scores[expert] > best[k - 1].weight; --k) best[k] = best[k - 1];
      best[k] = {local_number(expert), scores[expert]};
    }
    const float max_score = best.front().weight;
    double total = 0;
    for (RoutedExpert& entry : best) {
      entry.weight = std::exp(entry.weight - max_score);
      total += entry.weight;
    }
    if (!route.routing.renormalized) total = kernels.exponentiate(scores, max_score, 1, nullptr);
    for (RoutedExpert& entry : best) entry.weight = static_cast<float>(entry.weight / total);
  }
}

void group_by_expert(const Kernels& kernels, const op::MoeFfn& moe, const WorkerContext& ctx) {
  MoeRunner(kernels, moe, ctx).group_by_expert();
}

void run_moe_ffn(const Kernels& kernels, const op::MoeFfn& moe, const WorkerContext& ctx) {
  MoeRunner(kernels, moe, ctx).run();
}

}  // namespace shardfit::cpu
