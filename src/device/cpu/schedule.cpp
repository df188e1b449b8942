#include "device/cpu/schedule.h"

#include <algorithm>
#include <tuple>

#include "base/overloaded.h"
#include "device/cpu/experts.h"
#include "quant/cpu_workspace.h"

namespace shardfit::cpu {
namespace {

// With this many rows or fewer, handing a row to another core costs more than computing it.
constexpr int64_t kFewRows = 2;

struct Access {
  std::vector<Region> reads;
  std::vector<Region> writes;
  bool is_unknown = false;
};

// A placeholder for the part of the workspace that holds staged inputs or the MoE scratch. The real
// size varies with the call.
constexpr Region kStaged{Buffer{}, 0, 1};

uint64_t staged_bytes(const op::Linear& linear) {
  return staged_row_bytes(linear.weight.matrix, linear.may_round);
}

// Returns whether matmul `b` can reuse the input that was staged for `a`.
bool shares_staged_input(const op::Linear& a, const op::Linear& b) {
  const auto form = [](const op::Linear& linear) {
    return std::tuple(linear.in.region.buffer, linear.in.region.offset, linear.out.rows,
                      linear.weight.matrix.columns);
  };
  return form(a) == form(b) && cpu::can_share_staged_input(a.weight.matrix, b.weight.matrix);
}

// Returns the regions that a task reads and writes. Three kinds of op are two tasks, of which the
// first is a row pass. Attention first stores keys and values, a MoE FFN first groups its tokens,
// and some matmuls first stage their input.
Access access_of(const Op& operation, bool rowwise, const Region& workspace) {
  return std::visit(
      Overloaded{[](const op::Embed& embed) {
                   return Access{{}, {embed.out.region}};
                 },
                 [&](const op::Linear& linear) {
                   if (rowwise) return Access{{linear.in.region}, {kStaged}};
                   // Each worker has its own panel, so in the workspace matmuls conflict only with
                   // attention.
                   const Region in = staged_bytes(linear) > 0 ? kStaged : linear.in.region;
                   return Access{{in, linear.other.region, workspace}, {linear.out.region}};
                 },
                 [&](const op::Attention& a) {
                   if (rowwise) return Access{{a.keys.region, a.values.region}, {a.cache}};
                   // With a ring buffer, this task also stores every slice after the first.
                   if (a.ring_pages > 0) {
                     return Access{{a.queries.region, a.keys.region, a.values.region},
                                   {a.out.region, a.cache, workspace}};
                   }
                   return Access{{a.queries.region, a.cache}, {a.out.region, workspace}};
                 },
                 [&](const op::Experts& e) {
                   if (rowwise) return Access{{e.in.region, e.choices.region}, {kStaged}};
                   return Access{{e.in.region, workspace}, {e.out.region, kStaged}};
                 },
                 [](const op::Convolve& c) {
                   return Access{{c.in.region}, {c.out.region, c.history}};
                 },
                 [](const op::Delta& d) {
                   return Access{{d.queries.region, d.keys.region, d.values.region, d.steps.region,
                                  d.strengths.region},
                                 {d.out.region, d.states}};
                 },
                 [](const op::EachRow& each) {
                   return Access{{each.in.region, each.other.region}, {each.out.region}};
                 },
                 [](const op::Mix& mix) {
                   return Access{{mix.in.region, mix.choices.region}, {mix.out.region}};
                 },
                 [](const op::Combine& c) {
                   return Access{{c.other.region, c.in.region}, {c.out.region}};
                 },
                 [](const op::Multiply& /*product*/) { return Access{.is_unknown = true}; },
                 [](const rule::Any& /*rule*/) { return Access{.is_unknown = true}; },
                 [](const op::Discard& /*discard*/) { return Access{}; },
                 [](const auto& unary) {
                   return Access{{unary.in.region}, {unary.out.region}};
                 }},
      operation);
}

// Returns whether even a single row is worth splitting among all workers. That includes unary ops,
// because a row of logits is long.
bool shares_its_rows(const Op& operation) {
  return has_own_sizes(operation) ||
         holds_any<op::Linear, op::Activate, op::HeadProduct, op::Convolve, op::Delta>(operation);
}

bool overlap(const std::vector<Region>& some, const std::vector<Region>& others) {
  return std::ranges::any_of(some, [&](const Region& region) {
    return std::ranges::any_of(others, [&](const Region& other) { return region.overlaps(other); });
  });
}

bool conflict(const Access& a, const Access& b) {
  return a.is_unknown || b.is_unknown || overlap(a.writes, b.reads) || overlap(a.reads, b.writes) ||
         overlap(a.writes, b.writes);
}

void store_rows(const op::Attention& attention, const HostCall& call, Range rows) {
  const KvLayout& layout = attention.layout;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const TokenRecord& token = call.token(row);
    for (int64_t head = 0; head < layout.heads; ++head) {
      store_kv(layout, call.cached_head(attention, token, token.position, head),
               token.position % kPageTokens, host_row(attention.keys, row) + head * layout.head_dim,
               host_row(attention.values, row) + head * layout.head_dim);
    }
  }
}

// A ring buffer has limited room beside the sliding window, so a long call is processed in slices.
void attend_in_slices(const Kernels& kernels, const op::Attention& attention, const Team& team) {
  const int64_t tokens = team.call.launch.tokens;
  for (int64_t first = 0; first < tokens; first += attention.tokens_at_once()) {
    const Range slice{first, std::min(first + attention.tokens_at_once(), tokens)};
    if (first > 0) {
      team.worker.barrier();
      const Range mine = team.worker.share(slice.size());
      store_rows(attention, team.call, {first + mine.begin, first + mine.end});
      if (team.worker.index() == 0) team.claimed.store(0, std::memory_order_relaxed);
      team.worker.barrier();
    }
    kernels.attend(attention, team, slice);
  }
}

void select_rows(const op::Select& select, const HostCall& call, Range rows) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    std::copy_n(host_row(select.in, call.output_token(row)), select.out.width,
                host_row(select.out, row));
  }
}

void copy_rows(const op::Copy& copy, Range rows) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    float* out = host_row(copy.out, row);
    float* filled = out;
    if (!copy.columns.empty()) {
      filled = std::copy_n(host_row(copy.in, row) + copy.columns.begin, copy.columns.size(),
                           std::fill_n(out, copy.first_column, 0.0F));
    }
    std::fill(filled, out + copy.out.width, 0.0F);
  }
}

void perform(const Kernels& kernels, const Op& operation, bool rowwise, const Team& team) {
  const HostCall& call = team.call;
  const auto share = [&](int64_t rows) {
    if (call.launch.tokens > kFewRows) return team.worker.share(rows);
    return Range{0, team.worker.index() == 0 ? rows : 0};
  };
  const auto mine = [&](const Operand& out) { return share(call.rows(out)); };
  std::visit(
      Overloaded{
          [&](const op::Embed& embed) { kernels.embed(embed, call, mine(embed.out)); },
          [&](const op::Norm& norm) { kernels.norm(norm, call, mine(norm.out)); },
          [&](const op::Round& round) { kernels.round(round, call, mine(round.out)); },
          [&](const op::Rope& rope) { kernels.rope(rope, call, mine(rope.out)); },
          [&](const op::Combine& combine) { kernels.combine(combine, call, mine(combine.out)); },
          [&](const op::Select& select) { select_rows(select, call, mine(select.out)); },
          [&](const op::Copy& copy) { copy_rows(copy, mine(copy.out)); },
          [&](const op::Linear& linear) {
            if (call.rows(linear.out) == 0) return;
            rowwise ? kernels.stage(linear, team, mine(linear.out)) : kernels.linear(linear, team);
          },
          [&](const op::Attention& attention) {
            if (!rowwise) return attend_in_slices(kernels, attention, team);
            store_rows(attention, call,
                       share(std::min(call.launch.tokens, attention.tokens_at_once())));
          },
          [&](const op::Activate& activate) {
            kernels.activate(activate,
                             team.worker.share(call.rows(activate.out) * activate.out.width, 16));
          },
          [&](const op::Route& route) { route_rows(kernels, route, mine(route.out)); },
          [&](const op::Experts& experts) {
            if (call.rows(experts.out) == 0) return;
            if (!rowwise) return run_experts(kernels, experts, team);
            if (team.worker.index() == 0) group_by_expert(kernels, experts, team);
          },
          [&](const op::Mix& mix) { kernels.mix(mix, call, mine(mix.out)); },
          [&](const op::Multiply& product) { kernels.multiply(product, team); },
          [&](const op::HeadProduct& product) { kernels.multiply_heads(product, team); },
          [&](const op::Convolve& convolution) { kernels.convolve(convolution, team); },
          [&](const op::Delta& delta) { kernels.recur(delta, team); },
          [&](const op::EachRow& each) {
            kernels.follow(each.for_one, mine(each.out).scaled(rule::rows_of(each.for_one)));
          },
          [&](const rule::Any& any) { kernels.follow(any, team.worker.share(rule::rows_of(any))); },
          [](const op::Discard& /*discard*/) {}},
      operation);
}

}  // namespace

Schedule::Schedule(const std::vector<Op>& ops, const CallRegions& regions) : regions_(regions) {
  const op::Linear* staged = nullptr;  // The matmul whose staged input is still valid.
  for (const Op& operation : ops) {
    if (std::holds_alternative<op::Discard>(operation)) continue;
    const auto* linear = std::get_if<op::Linear>(&operation);
    if (linear != nullptr && staged_bytes(*linear) > 0 &&
        (staged == nullptr || !shares_staged_input(*staged, *linear))) {
      tasks_.push_back({operation, true});
      staged_row_bytes_ = std::max(staged_row_bytes_, staged_bytes(*linear));
      staged = linear;
    }
    const auto* experts = std::get_if<op::Experts>(&operation);
    tasks_.push_back({operation, !shares_its_rows(operation)});
    if (experts != nullptr || std::holds_alternative<op::Attention>(operation)) {
      tasks_.push_back({operation, false});
    }
    if (experts != nullptr) experts_.emplace_back(experts->shape(), experts->out.rows);
    const Access access = access_of(operation, false, regions_.workspace);
    if (staged != nullptr &&
        conflict({{}, access.writes, access.is_unknown}, {{staged->in.region, kStaged}})) {
      staged = nullptr;
    }
  }
  counters_ = std::vector<Counter>(tasks_.size());
  place_barriers(false);
  place_barriers(true);
}

void Schedule::place_barriers(bool few_rows) {
  // The bool says that only worker 0 runs the task.
  std::vector<std::pair<Access, bool>> unfinished;
  for (Task& task : tasks_) {
    const Access access = access_of(task.operation, task.rowwise, regions_.workspace);
    const bool alone = few_rows && task.rowwise;
    const bool needed = std::ranges::any_of(unfinished, [&](const auto& earlier) {
      return !(alone && earlier.second) && conflict(access, earlier.first);
    });
    (few_rows ? task.barrier_before_few_rows : task.barrier_before) = needed;
    if (needed) unfinished.clear();
    unfinished.emplace_back(access, alone);
  }
}

void Schedule::run(const Kernels& kernels, ThreadPool& pool, const Launch& launch) {
  for (Counter& counter : counters_) counter.claimed.store(0, std::memory_order_relaxed);
  HostCall call{regions_, launch};
  const Region& all = regions_.workspace;
  uint64_t staged = staged_row_bytes_ * std::max(launch.tokens, launch.logits.size());
  for (const auto& [shape, rows] : experts_) {
    staged = std::max(staged, moe_workspace_bytes(shape, launch.count(rows)));
  }
  call.regions.workspace = all.part(staged, all.bytes - staged);
  pool.run([&](const ThreadPool::Worker& worker) {
    for (size_t i = 0; i < tasks_.size(); ++i) {
      const Task& task = tasks_[i];
      if (launch.tokens <= kFewRows ? task.barrier_before_few_rows : task.barrier_before) {
        worker.barrier();
      }
      perform(kernels, task.operation, task.rowwise,
              {call, worker, counters_[i].claimed, host_address(all)});
    }
  });
}

}  // namespace shardfit::cpu
